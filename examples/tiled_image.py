"""Smooth an image and enlarge it twofold, in tiles, with no seams.

python examples/tiled_image.py large.tif                      # a generated image
python examples/tiled_image.py large.tif --image img2d.tif
"""

import argparse

import numpy as np

import gapless as gl

SIGMA = 2
REACH = 4 * SIGMA + 1  # the Gaussian's radius, and one pixel for the interpolation


def smooth_and_enlarge(tile):
    if gl.current().xp is np:
        from scipy import ndimage
    else:
        from cupyx.scipy import ndimage
    smooth = ndimage.gaussian_filter(tile.astype("f4"), SIGMA)
    return ndimage.zoom(smooth, 2, order=1, mode="nearest", grid_mode=True)


def enlarge(image, out, tile=200):
    # With no boundary, a tile ends where the image does, and the filters' own modes apply there.
    return gl.map(smooth_and_enlarge, image, axis=(0, 1), chunk=tile, halo=REACH, scale=2, out=out)


def generate():
    return np.random.default_rng(0).integers(0, 4096, (450, 700), "u2")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", nargs="?", default="large.tif")
    parser.add_argument("--image", help="default: a generated one")
    arguments = parser.parse_args()
    print(enlarge(arguments.image or generate(), arguments.out))
