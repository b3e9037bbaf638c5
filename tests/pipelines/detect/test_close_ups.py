import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.photos import TEMPLATE
from svface.pipelines.detect.close_ups import CloseUp, Layout, View
from svface.pipelines.detect.faces import Faces

VIEWS = st.builds(View, st.sampled_from([0, 90, 180, 270, 20, -20]), st.booleans())
COLOURS = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0), (0, 255, 255)])


@pytest.mark.quick
@given(st.lists(VIEWS, min_size=1, max_size=4), st.floats(-40, 40), st.sampled_from([1, 3]))
def test_points_seen_in_any_view_lead_back_to_the_photo(views, degrees, zoom):
    """Coloured spots stand for the landmarks, and a search for their colours for the network."""
    points, photo = (TEMPLATE * zoom).round(), np.zeros((130 * zoom, 120 * zoom, 3), np.uint8)
    for (x, y), colour in zip(points.astype(int), COLOURS, strict=True):
        photo[y - 3 * zoom : y + 3 * zoom + 1, x - 3 * zoom : x + 3 * zoom + 1] = colour
    close_up = CloseUp(photo, np.array([16, 24, 96, 112]) * zoom, Layout(96, 66, tuple(views)), degrees)
    boxes, seen = [], []
    for at, view in enumerate(views):
        corner = np.array([at % 2, at // 2]) * 96
        tile = close_up.picture[corner[1] : corner[1] + 96, corner[0] : corner[0] + 96]
        spots = [np.argwhere(np.abs(tile - colour).max(2) < 128).mean(0)[::-1] + corner for colour in COLOURS]
        seen.append(np.array(spots)[[1, 0, 2, 4, 3]] if view.mirrored else spots)  # the picture's left first
        boxes.append([*(corner + 15), *(corner + 81)])
    found = close_up.sightings(Faces(np.array(boxes, float), np.full(len(views), 0.8), np.array(seen)))
    assert np.abs(found.landmarks - points).max() < zoom and (found.scores == 0.8).all()
