"""Short ways to the images of a path, and to their embeddings."""

from svface.pipelines.data.open_images import open_images
from svface.pipelines.evaluate.protocols.pairs import embed_pairs, load_pairs, score_pairs
from svface.pipelines.inference.embed import embed
from svface.pipelines.inference.opening import open_embedder
from svface.pipelines.inference.options import ModelChoice
from svface.pipelines.runtime.job import Job


def names_in(path):
    images = open_images(path)
    return list(map(images.name, range(len(images))))


def embed_crops(model, path, out, flip=True):
    return embed(ModelChoice(model, detector=None, flip=flip), path, out, overwrite=True)


def embed_photos(model, path, out):
    return embed(ModelChoice(model), path, out, overwrite=True)


def verify_model(model, file, flip=True):
    pairs = load_pairs(file)
    return score_pairs(embed_pairs(open_embedder(model), pairs, Job(), flip=flip), pairs, flip=flip)
