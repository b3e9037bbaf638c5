"""The head and its optimisers as a training loop meets them."""

import copy
import io

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import partial_fc
from partial_fc import PartialFC, reference
from support.heads import EVERY_LOSS, SGD_OPTIONS, SV_AM

every_setup = pytest.mark.parametrize(
    ("rate", "kind"),
    [
        *((rate, kind) for rate in (1.0, 0.3, 0.01) for kind in ("sgd", "adamw")),
        *[(1.0, "sgd in bfloat16"), (0.01, "sgd in bfloat16"), (0.3, "adamw in bfloat16")],
    ],
)


def build(rate=0.3, kind="sgd", classes=300, dim=16, loss=SV_AM, **options):
    state_dtype = torch.bfloat16 if "bfloat16" in kind else None
    head = PartialFC(classes, dim, loss, rate, state_dtype=state_dtype, **{"tile_rows": 32} | options)
    return head, partial_fc.SGD(head, **SGD_OPTIONS) if "sgd" in kind else partial_fc.AdamW(head)


def batch(head, seed, size=8):
    generator, device = torch.Generator().manual_seed(seed), head.weight.device
    embeddings = torch.randn(size, head.dim, generator=generator).to(device).requires_grad_()
    return embeddings, torch.randint(head.num_classes, (size,), generator=generator).to(device)


def train(head, optimizer, seeds):
    for seed in seeds:
        head(*batch(head, seed)).backward()
        optimizer.step()
        optimizer.zero_grad()


def snapshot(head, optimizer):
    return copy.deepcopy([head.state_dict(), optimizer.state_dict()["state"]])


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.quick
@every_setup
def test_state_dict_resumes_bit_for_bit(rate, kind):
    head, optimizer = build(rate, kind)
    train(head, optimizer, range(7))
    file = io.BytesIO()
    torch.save([head.state_dict(), optimizer.state_dict()], file)
    train(head, optimizer, range(7, 14))

    resumed = build(rate, kind)
    for part, state in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    train(*resumed, range(7, 14))
    assert_same(snapshot(*resumed), snapshot(head, optimizer))


def test_a_head_that_has_trained_on_takes_back_its_earlier_state():
    head, optimizer = build(0.2)
    train(head, optimizer, range(5))
    lagging, centers = copy.deepcopy([optimizer.state_dict(), head.state_dict()]), head.centers()
    optimizer.catch_up()
    settled = copy.deepcopy(head.state_dict())

    both = list(zip((optimizer, head), lagging, strict=True))
    for loads in both, [(head, settled)], both[::-1]:
        train(head, optimizer, range(5, 12))
        for part, state in loads:
            part.load_state_dict(state)
        assert_same(head.centers(), centers)


def test_a_state_of_another_kind_is_refused():
    with pytest.raises(ValueError, match="another optimiser, shard or sampling"):
        build(1.0)[1].load_state_dict(build(0.3)[1].state_dict())


@pytest.mark.quick
@every_setup
def test_only_a_step_changes_state(rate, kind):
    head, optimizer = build(rate, kind)
    train(head, optimizer, range(3))
    before = snapshot(head, optimizer)
    embeddings, labels = batch(head, 9)

    head.centers()
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            head(*batch(head, 9, size=50))
    optimizer.step()
    for either in optimizer, head:
        head(embeddings, labels).backward()
        either.zero_grad()
        optimizer.step()
    for skip in True, torch.tensor(1.0):
        head(embeddings * torch.nan, labels).backward()
        optimizer.step(skip=skip)
    optimizer.step()

    assert head.weight.grad is None
    assert_same(snapshot(head, optimizer), before)
    train(head, optimizer, [3])
    assert not torch.equal(head.weight, before[0]["weight"])


class OnDevice(torch.Tensor):
    """A flag that the optimiser treats as it would one on a GPU: it must not read it."""

    is_cpu = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __bool__(self):
        raise AssertionError("the host read the flag")


def test_the_self_check_takes_the_path_of_a_flag_on_the_device(monkeypatch):
    monkeypatch.setattr("partial_fc.check.SHAPES", [(203, 45, 75)])
    monkeypatch.setattr("partial_fc.check._flag", lambda skip, _: torch.tensor(skip).as_subclass(OnDevice))
    assert partial_fc.check_kernels("cpu", kernels="torch", state_dtype=torch.bfloat16) < 1e-4
    monkeypatch.setattr("partial_fc.optim._masked_unless", lambda _, gradients: gradients)
    with pytest.raises(ArithmeticError, match="to be skipped"):
        partial_fc.check_kernels("cpu", kernels="torch")


@every_setup
def test_a_skip_that_the_host_cannot_read(rate, kind):
    (head, optimizer), plain = build(rate, kind), build(rate, kind)
    train(*plain, range(4))
    for seed in range(4):
        embeddings, labels = batch(head, seed)
        head(embeddings * torch.nan, labels).backward()
        optimizer.step(skip=torch.tensor(True).as_subclass(OnDevice))
        head.steps -= 1
        head(embeddings, labels).backward()
        optimizer.step(skip=torch.tensor(False).as_subclass(OnDevice))
    assert_same(snapshot(head, optimizer), snapshot(*plain))


@pytest.mark.parametrize("compute_dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rate", [1.0, 0.5])
def test_kept_and_recomputed_tiles_give_the_same_bits(rate, compute_dtype):
    runs = [build(rate, compute_dtype=compute_dtype, workspace_mb=size) for size in (0, 0.0025, 10)]
    for run in runs:
        train(*run, range(5))
        assert_same(snapshot(*run), snapshot(*runs[0]))


@pytest.mark.parametrize(("workspace_mb", "products"), [(0, 4), (3 / 256, 3.5), (6 / 256, 3)])
def test_the_workspace_saves_one_product_and_is_shared_by_micro_batches(workspace_mb, products):
    head, optimizer = build(1.0, classes=256, workspace_mb=workspace_mb)
    for seed in range(2):
        with FlopCounterMode(display=False) as counter:
            losses = [head(*batch(head, seed)) for _ in range(3)]  # 8 KiB of logits each
            sum(losses).backward()
            optimizer.step()
        assert counter.get_total_flops() == products * 3 * 2 * 8 * 256 * 16


def test_no_allocation_grows_with_the_shard():
    def largest_allocation(classes):
        head, optimizer = build(2000 / classes, classes=classes, dim=64, tile_rows=500)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            train(head, optimizer, range(2))
        return max(event.self_cpu_memory_usage for event in trace.events())

    assert 0 < largest_allocation(400_000) == largest_allocation(40_000) < 2000 * 64 * 4


def test_grad_scale_undoes_a_scaled_loss():
    (head, optimizer), plain = build(), build()
    train(*plain, [0])
    (1024 * head(*batch(head, 0))).backward()
    optimizer.step(grad_scale=torch.tensor(1024.0))
    assert_same(head.centers(), plain[0].centers())


def test_zero_grad_between_forward_and_backward_and_a_scheduler():
    (head, optimizer), plain = build(), build()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    for seed in range(3):
        loss = head(*batch(head, seed))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        train(*plain, [seed])
        plain[1].param_groups[0]["lr"] /= 2
    assert_same(head.centers(), plain[0].centers())


def test_backward_after_the_weights_moved_is_an_error():
    head, optimizer = build()
    stale = head(*batch(head, 0))
    train(head, optimizer, [1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_frozen_embeddings_or_frozen_centres():
    (head, optimizer), (frozen, idle), plain = build(), build(), build()
    embeddings, labels = batch(head, 0)
    head(embeddings.detach(), labels).backward()
    optimizer.step()
    train(*plain, [0])
    assert_same(head.centers(), plain[0].centers())

    before = frozen.requires_grad_(False).centers()
    frozen(embeddings, labels).backward()
    idle.step()
    assert embeddings.grad.abs().sum() > 0
    assert_same(frozen.centers(), before)
    first = frozen.sampled
    frozen(embeddings, labels)
    assert not torch.equal(frozen.sampled, first)


def test_lagging_rows_survive_copies_loads_and_a_new_optimiser():
    head, optimizer = build(0.05)
    train(head, optimizer, range(6))
    centers = head.centers()
    assert not torch.equal(centers, head.weight)

    loaded, converted, replaced = (copy.deepcopy(head) for _ in range(3))
    loaded.load_centers(2 * centers)
    assert_same(loaded.centers(), 2 * centers)
    torch.testing.assert_close(converted.double().centers().float(), centers)
    partial_fc.AdamW(replaced)
    assert_same(replaced.centers(), centers)

    optimizer.detach()
    assert_same(head.weight.detach(), centers)
    train(head, torch.optim.SGD(head.parameters(), lr=0.1), [6])
    assert not torch.equal(head.weight, centers)


def test_a_compiled_step_leaves_the_head_as_it_is():
    (head, optimizer), plain = build(), build()
    train(*plain, [0])
    torch.compile(head, backend="eager")(*batch(head, 0)).backward()
    optimizer.step()
    assert_same(head.centers(), plain[0].centers())


def test_double_overrides_the_compute_type():
    head, optimizer = build(compute_dtype=torch.bfloat16)
    train(head, optimizer, [0])
    embeddings, labels = batch(head.double(), 1)
    loss = head(embeddings, labels)
    expected = reference.loss(embeddings.double(), head.centers(), labels, SV_AM, sampled=head.sampled)
    torch.testing.assert_close(loss, expected, rtol=0, atol=1e-12)
    train(head, optimizer, [1])


def test_autocast_around_the_head_changes_nothing():
    inside, outside = build(), build()
    with torch.autocast("cpu", torch.bfloat16):
        train(*inside, range(2))
    train(*outside, range(2))
    assert_same(snapshot(*inside), snapshot(*outside))


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(3))
def test_16_bits_are_as_close_as_autocast(seed, narrow):
    """The tolerance: 1.5 times the error that rounding the product already gives the plain formula."""
    head = PartialFC(1507, 123, SV_AM, compute_dtype=narrow, seed=seed, tile_rows=400)
    noise, labels = batch(head, seed, size=252)
    embeddings = (noise + 50 * head.centers()[labels]).detach()

    def plain(dtype, autocast):
        x, w = (value.to(dtype, copy=True).requires_grad_() for value in (embeddings, head.centers()))
        with torch.autocast("cpu", narrow, enabled=autocast):
            loss = reference.loss(x, w, labels, SV_AM)
        loss.backward()
        return loss, x.grad, w.grad

    exact, rounded = plain(torch.float64, False), plain(torch.float32, True)
    loss = head(embeddings.requires_grad_(), labels)
    loss.backward()
    for ours, theirs, truth in zip((loss, embeddings.grad, head.weight.grad), rounded, exact, strict=True):
        assert (ours - truth).norm() <= 1.5 * (theirs - truth).norm() + 1e-3 * truth.norm()


class NoHostCopies(TorchDispatchMode):
    """Copying a tensor from the host also stalls a GPU, which the meta device alone does not show."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        for value in args:
            assert not (isinstance(value, torch.Tensor) and value.is_cpu and value.dim()), operation
        return operation(*args, **kwargs or {})


@every_setup
@pytest.mark.parametrize("loss", EVERY_LOSS[::11])
def test_a_whole_step_never_reads_the_device(rate, kind, loss):
    head, optimizer = build(rate, kind, 40_000, loss=loss, device="meta", tile_rows=30_000, workspace_mb=1)
    embeddings, labels = batch(head, 0)
    with NoHostCopies():
        for _ in range(2):
            value = head(embeddings, labels)
            value.backward()
        optimizer.step(grad_scale=value.detach(), skip=value.isnan())
    assert head.steps == 1 and embeddings.grad.shape == embeddings.shape


@pytest.mark.parametrize(
    ("labels", "error", "message"),
    [
        ([0, 300], ValueError, "label 300 is out of range: labels must be from 0 to 299"),
        ([-1, 0], ValueError, "label -1 is out of range"),
        ([0.0, 1.0], TypeError, "labels must be integers"),
        ([0, 1, 2], ValueError, "2 embeddings need as many labels"),
    ],
)
def test_bad_labels_are_errors(labels, error, message):
    with pytest.raises(error, match=message):
        build()[0](torch.randn(2, 16), torch.tensor(labels))


def test_grad_scaler_is_refused():
    head, optimizer = build()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(head(*batch(head, 0))).backward()
    with pytest.raises(RuntimeError, match="GradScaler is for the backbone"):
        scaler.step(optimizer)
