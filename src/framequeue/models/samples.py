"""Made-up inputs on which a backend compares number types."""

import numpy as np

from framequeue.backends.base import Array

SAMPLE_TEXTS = (
    "a photo of a dog.",
    "sunset",
    "two children fly a red kite on a windy beach while their parents watch from the dunes",
    "invoice 2041, total $318.50, due 3 March",
    "a blurry screenshot of a spreadsheet",
    "un vélo appuyé contre un mur de briques",
    "close-up of a bee on lavender",
    "traffic at night, seen from a bridge",
    "x-ray of a broken wrist",
    "a cartoon robot waving",
    "雪山の写真",
    "an empty white room",
)


def sample_pictures(size: tuple[int, int], count: int = 12) -> Array:
    """Overlapping, shaded discs of all sizes, which have the edge and colour statistics of photographs."""
    random = np.random.default_rng(0)
    y, x = np.mgrid[0 : 1 : size[1] * 1j, 0 : 1 : size[0] * 1j]
    pictures = []
    for discs in np.geomspace(3, 300, count):
        tint = random.uniform(40, 215, 3)
        picture = tint + np.multiply.outer(y - 0.5, random.normal(0, 60, 3))
        for radius in np.sort(0.02 / random.uniform(0.05, 1, int(discs)) ** random.uniform(0.8, 1.2))[::-1]:
            centre_x, centre_y = random.random(2)
            band = slice(*np.searchsorted(y[:, 0], [centre_y - radius, centre_y + radius]))
            inside = (x[band] - centre_x) ** 2 + (y[band] - centre_y) ** 2 < radius**2
            shading = (x[band][inside] - centre_x) / radius * random.normal(0, 25)
            picture[band][inside] = tint + random.normal(0, 50) + random.normal(0, 25, 3) + shading[:, None]
        pictures.append(picture + random.normal(0, random.uniform(0, 6), picture.shape))
    return np.asarray(np.clip(pictures, 0, 255), np.uint8)
