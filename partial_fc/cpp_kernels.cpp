// The tile kernels for a CPU. kernels.py says what each one does, and cpp_kernels.py builds and calls them.
//
// One thread handles a whole row, so the row stays in its cache, and results do not depend on the threads.
// Tiles hold `Element` and tables `Stored`. The build sets each to float or Bfloat16.

#include <cstdint>

using Index = int64_t;

template <class To, class From> static inline To bits(From value) {
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

// The upper half of a float. As a class with conversions, it would keep loops from vectorising.
using Bfloat16 = uint16_t;

static inline float load(float value) { return value; }
static inline float load(Bfloat16 value) { return bits<float>(uint32_t(value) << 16); }
static inline void store(float *place, float value) { *place = value; }
static inline void store(Bfloat16 *place, float value) {
  const uint32_t all = bits<uint32_t>(value);
  *place = value == value ? (all + 0x7fff + (all >> 16 & 1)) >> 16 : 0x7fc0;  // to the nearest even
}

static inline uint32_t mix(uint32_t x) {
  x = (x ^ x >> MIX_SHIFT_0) * MIX_FACTOR_0;
  return (x ^ x >> MIX_SHIFT_1) * MIX_FACTOR_1;
}

// Stores one row with stochastic rounding, as rounding.py defines it.
static inline void round_row(Bfloat16 *place, const float *values, Index dim, Index key, Index row) {
  const uint32_t row_key = mix(uint32_t(key + row));
#pragma omp simd
  for (int32_t j = 0; j < int32_t(dim); j++) {
    const uint32_t noisy = bits<uint32_t>(values[j]) + (mix(row_key + j) >> 16);
    place[j] = values[j] == values[j] ? noisy >> 16 : 0x7fc0;
  }
}

// If `value` is NaN, so is the result.
static inline float at_least(float value, float least) { return value < least ? least : value; }

// e^x for x up to 0, to 2e-7. Unlike the C library's, it vectorises.
static inline float exponential(float x) {
  x = at_least(x, MIN_EXPONENT);
  const float rounder = 0x1.8p23f;  // adding it leaves the nearest whole number in the lowest bits
  float rounded = x * 1.44269504f + rounder, n = rounded - rounder;
  float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // x - n ln 2, in two parts
  float tail = 1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720)));
  return (1 + r * (1 + r * (0.5f + r * tail))) * bits<float>((bits<uint32_t>(rounded) + 127) << 23);
}

// A tile's rows of the shard, and what brings them up to date. Any pointer but `weight` may be null.
struct Rows {
  Stored *weight, *momentum;
  Index dim, start, size;
  const Index *ids;
  const int32_t *last;
  const double *ring;
  Index ring_size;

  Index row(Index slot) const { return ids ? ids[slot] : start + slot; }
  const double *catch_up(Index slot) const { return ring + last[row(slot)] % ring_size * 4; }

  // The hardware prefetcher cannot predict scattered rows, and stops at a page boundary.
  void prefetch(Index slot) const {
    if (slot >= size) return;
    Index next = row(slot);
    if (last) __builtin_prefetch(last + next);
    for (Index j = 0; j < dim; j += 64 / sizeof(Stored)) {
      __builtin_prefetch(weight + next * dim + j, 0, 2);
      if (momentum) __builtin_prefetch(momentum + next * dim + j, 0, 2);
    }
  }
};

static inline float inverse_norm(float square) { return 1 / at_least(__builtin_sqrtf(square), MIN_NORM); }

template <class Out> static void gather_as(Index threads, const Rows *tile, Out *out) {
  const Index dim = tile->dim;
#pragma omp parallel for num_threads(threads)
  for (Index slot = 0; slot < tile->size; slot++) {
    tile->prefetch(slot + 1);
    const Stored *w = tile->weight + tile->row(slot) * dim, *v = w;
    float ww = 1, wv = 0, square = 0;
    if (tile->ring) {
      v = tile->momentum + tile->row(slot) * dim;
      ww = tile->catch_up(slot)[0], wv = tile->catch_up(slot)[1];
    }
    const auto current = [=](Index j) { return ww * load(w[j]) + wv * load(v[j]); };
#pragma omp simd reduction(+ : square)
    for (Index j = 0; j < dim; j++) square += current(j) * current(j);
    const float inv_norm = inverse_norm(square);
#pragma omp simd
    for (Index j = 0; j < dim; j++) store(out + slot * dim + j, current(j) * inv_norm);
  }
}

// Into a tile, or else as floats for the target centres.
extern "C" void gather(Index threads, const Rows *tile, Element *out, float *exact) {
  exact ? gather_as(threads, tile, exact) : gather_as(threads, tile, out);
}

extern "C" void exponentiate(
    Index threads, Element *logits, Index batch, Index stride, Index start, Index size, const bool *active,
    const Index *target_slots, const float *target_logits, float gain, float offset, float ceiling,
    float *hardest, float *maxima, float *totals, Index *boosted, float *rescales) {
#pragma omp parallel for num_threads(threads)
  for (Index sample = 0; sample < batch; sample++) {
    Element *z = logits + sample * stride;
    const Index target = target_slots[sample] - start;
    if (target >= 0 && target < size) store(z + target, MASKED);
    for (Index k = 0; active && k < size; k++)
      if (!active[k]) store(z + k, MASKED);

    float largest = MASKED;
#pragma omp simd reduction(max : largest)
    for (Index k = 0; k < size; k++) largest = at_least(largest, load(z[k]));
    hardest[sample] = at_least(hardest[sample], largest);
    int filtered = 0;
    if (largest > ceiling) {
      largest = MASKED;
#pragma omp simd reduction(max : largest) reduction(+ : filtered)
      for (Index k = 0; k < size; k++) {
        const float logit = load(z[k]), kept = logit > ceiling ? MASKED : logit;
        filtered += logit > ceiling;
        largest = at_least(largest, kept);
        store(z + k, kept);
      }
    }
    const float target_logit = target_logits ? target_logits[sample] : __builtin_inff();
    const float top = largest > target_logit ? largest + gain * largest + offset : largest;
    const float maximum = at_least(maxima[sample], filtered ? at_least(top, 0) : top);

    float sum = filtered ? filtered * exponential(-maximum) : 0;
    int count = 0;
#pragma omp simd reduction(+ : sum, count)
    for (Index k = 0; k < size; k++) {
      const float logit = load(z[k]), derivative = logit > target_logit ? 1 + gain : 1;
      const float addend = logit > target_logit ? offset - maximum : -maximum;
      const float term = exponential(logit * derivative + addend);
      count += logit > target_logit;
      sum += term;
      store(z + k, term * derivative);
    }
    rescales[sample] = __builtin_expf(maxima[sample] - maximum);
    maxima[sample] = maximum;
    totals[sample] = totals[sample] * rescales[sample] + sum;
    boosted[sample] += count;
  }
}

extern "C" void apply_upstream(
    Index threads, Element *logit_grads, Index batch, Index stride, Index start, Index size,
    const float *shifts, const Index *target_slots, const float *maxima, const float *total_grads,
    const float *target_grads, const float *x, Index dim, Element *out) {
#pragma omp parallel for num_threads(threads)
  for (Index sample = 0; sample < batch; sample++) {
    float factor = __builtin_expf(shifts[sample] - maxima[sample]) * total_grads[sample];
    const Index target = target_slots[sample] - start;
    if (target >= 0 && target < size) {
      const float min_factor = __builtin_fabsf(target_grads[sample]) * MIN_FACTOR;
      if (__builtin_fabsf(factor) < min_factor) factor = min_factor;
      store(logit_grads + sample * stride + target, factor == 0 ? 0 : target_grads[sample] / factor);
    }
#pragma omp simd
    for (Index j = 0; j < dim; j++) store(out + sample * dim + j, x[sample * dim + j] * factor);
  }
}

struct SgdRule {
  float lr, mu, wd;
  Index weight_key, momentum_key;
};

// Brings one row's weights `w` and momentum `v` up to date, and steps them in place.
template <class Gradient>
static inline void step_row(const Rows *tile, Index slot, float *w, float *v, const Gradient *g, SgdRule rule) {
  const Index dim = tile->dim;
  const float lr = rule.lr, mu = rule.mu, wd = rule.wd;
  if (tile->ring) {
    const double *catch_up = tile->catch_up(slot);
    const float ww = catch_up[0], wv = catch_up[1], vw = catch_up[2], vv = catch_up[3];
#pragma omp simd
    for (Index j = 0; j < dim; j++) {
      const float stale = w[j];
      w[j] = ww * stale + wv * v[j];
      v[j] = vw * stale + vv * v[j];
    }
  }
  float square = 0, overlap = 0;
#pragma omp simd reduction(+ : square, overlap)
  for (Index j = 0; j < dim; j++) square += w[j] * w[j], overlap += w[j] * load(g[j]);
  const float inv_norm = inverse_norm(square), radial = wd - overlap * inv_norm * inv_norm * inv_norm;
#pragma omp simd
  for (Index j = 0; j < dim; j++) {
    v[j] = mu * v[j] + inv_norm * load(g[j]) + radial * w[j];
    w[j] -= lr * v[j];
  }
}

// A bfloat16 row is stepped in a float copy, so that its catch-up and its update are rounded together.
template <class Gradient>
static void step_row(const Rows *tile, Index slot, Bfloat16 *w, Bfloat16 *v, const Gradient *g, SgdRule rule) {
  const Index dim = tile->dim;
  float wide_w[dim], wide_v[dim];
#pragma omp simd
  for (Index j = 0; j < dim; j++) wide_w[j] = load(w[j]), wide_v[j] = load(v[j]);
  step_row(tile, slot, wide_w, wide_v, g, rule);
  round_row(w, wide_w, dim, rule.weight_key, tile->row(slot));
  round_row(v, wide_v, dim, rule.momentum_key, tile->row(slot));
}

// The gradient is one matrix product or, under gradient accumulation, a float sum of several.
extern "C" void sgd(
    Index threads, const Rows *tile, const bool *active, const Element *product, const float *sum,
    float lr, float mu, float decay, Index weight_key, Index momentum_key) {
  const SgdRule rule{lr, mu, decay, weight_key, momentum_key};
  const Index dim = tile->dim;
#pragma omp parallel for num_threads(threads)
  for (Index slot = 0; slot < tile->size; slot++) {
    tile->prefetch(slot + 1);
    if (active && !active[slot]) continue;
    Stored *w = tile->weight + tile->row(slot) * dim, *v = tile->momentum + tile->row(slot) * dim;
    if (sum) step_row(tile, slot, w, v, sum + slot * dim, rule);
    else step_row(tile, slot, w, v, product + slot * dim, rule);
  }
}

// Only for a table in bfloat16, which is the tile's `weight`.
extern "C" void store_rows(Index threads, const Rows *tile, const bool *active, const float *values, Index key) {
  const Index dim = tile->dim;
#pragma omp parallel for num_threads(threads)
  for (Index slot = 0; slot < tile->size; slot++) {
    if (active && !active[slot]) continue;
    const Index row = tile->row(slot);
    round_row(reinterpret_cast<Bfloat16 *>(tile->weight) + row * dim, values + slot * dim, dim, key, row);
  }
}
