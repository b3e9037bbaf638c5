"""The protocols in their plainest form, on whole score matrices, and embeddings with many tied scores."""

import itertools
import math
from fractions import Fraction

import numpy as np


def tied_embeddings(people, seed, flips=0.17):
    """Sixteen signs over 4 have length 1, and their products are exact: there are only 17 scores."""
    rng = np.random.default_rng(seed)
    signs = rng.choice([-1, 1], (max(people) + 1, 16))[people]
    return (signs * np.where(rng.random(signs.shape) < flips, -1, 1) / 4).astype(np.float32)


def point(genuine, impostor, far, rule="default"):
    """TAR and achieved FAR."""
    genuine, impostor = np.asarray(genuine), np.asarray(impostor)
    wanted = Fraction(str(far)) * len(impostor)
    if wanted < 1:
        return None, None
    thresholds = [*{*genuine.tolist(), *impostor.tolist()} - {-math.inf}, math.inf]
    curve = [(int((impostor >= t).sum()), (genuine >= t).mean()) for t in thresholds]
    if rule == "default":
        passed, tar = max(each for each in curve if each[0] <= wanted)
    elif rule == "nearest":
        passed, tar = min(curve, key=lambda each: (abs(each[0] - wanted), -each[1], -each[0]))
    else:
        threshold = sorted(impostor, reverse=True)[math.floor(wanted + Fraction(1, 2)) - 1]
        passed, tar = (impostor >= threshold).sum(), (genuine >= threshold).mean()
    return tar, passed / len(impostor)


def all_pairs(embeddings, people):
    first, second = np.triu_indices(len(people), 1)
    scores, same = (embeddings @ embeddings.T)[first, second], people[first] == people[second]
    return scores[same], scores[~same]


def megaface_ranks(probes, people, distractors):
    return np.array([
        1 + np.sum(distractors @ probes[probe] >= probes[probe] @ probes[mate])
        for probe, mate in itertools.permutations(range(len(probes)), 2)
        if people[probe] == people[mate]
    ])  # fmt: skip


def open_set(embeddings, people, gallery, probes):
    """Each known probe's score with its mate if that is first; and each unknown one's best."""
    known, unknown = [], []
    for probe in probes:
        scores, mate = embeddings[gallery] @ embeddings[probe], people[gallery] == people[probe]
        if mate.any():
            known.append(scores[mate][0] if scores[mate][0] > scores[~mate].max() else -math.inf)
        else:
            unknown.append(scores.max())
    return known, unknown


def trillion_identification(labelled, people, distractors):
    firsts = {person: people.tolist().index(person) for person in people}
    found, impostors = [], []
    for query in sorted(set(range(len(people))) - set(firsts.values())):
        others = [at for person, at in firsts.items() if person != people[query]]
        mate = labelled[query] @ labelled[firsts[people[query]]]
        impostors.append((np.concatenate([labelled[others], distractors]) @ labelled[query]).max())
        found.append(mate if mate > impostors[-1] else -math.inf)
    return point(found, impostors, 1e-3)[0]


def ijb_templates(raw, templates, media):
    pooled = {}
    for template in set(templates):
        own = templates == template
        total = sum(raw[own & (media == medium)].mean(axis=0) for medium in set(media[own]))
        pooled[template] = total / np.linalg.norm(total)
    return pooled
