"""One photo's features, with no classifier. Arguments: MODEL PHOTO"""

import sys

from hypermix_fast.data import read_images
from hypermix_fast.engines.engine import open_engine

if __name__ == "__main__":
    engine = open_engine(sys.argv[1], device="cpu")
    engine.embed(read_images(sys.argv[2:], engine.resize))
