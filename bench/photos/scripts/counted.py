"""The hypermix-fast command, and then a line of JSON with the number of images that the backbone ran on."""

import json
from unittest.mock import patch

from hypermix_fast.cli import main
from hypermix_fast.engines.torch_engine import TorchEngine

counts, embed = [], TorchEngine._embed


def counted(engine, images, run):
    counts.append(len(images))
    return embed(engine, images, run)


if __name__ == "__main__":
    try:
        with patch.object(TorchEngine, "_embed", counted):
            main()
    finally:
        print(json.dumps({"embedded": sum(counts)}))
