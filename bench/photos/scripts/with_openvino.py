"""Our fp32 export in OpenVINO's bf16, with our decoder. Arguments: BACKBONE.onnx STREAMS SUPPORT QUERIES"""

import sys
from pathlib import Path

import numpy as np
import openvino

from bench.photos.scripts.nearest_mean import label
from hypermix_fast.data import read_images

_BATCH = 8


def main(graph: str, streams: str, *folders: str) -> None:
    core = openvino.Core()
    model = core.read_model(graph)
    size = model.input().partial_shape[1].get_length()
    model.reshape([_BATCH, size, size, 3])
    hints = {"PERFORMANCE_HINT": "LATENCY" if streams == "1" else "THROUGHPUT", "NUM_STREAMS": streams}
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "bf16", **hints})

    def embed(paths: list[Path]) -> np.ndarray:
        queue, batches = openvino.AsyncInferQueue(compiled, int(streams)), {}
        queue.set_callback(
            lambda request, start: batches.update({start: request.get_output_tensor(0).data.copy()})
        )
        for start in range(0, len(paths), _BATCH):  # The next batch is decoded while the queue works.
            pixels = read_images(paths[start : start + _BATCH], size)
            queue.start_async(np.resize(pixels, (_BATCH, size, size, 3)), start)
        queue.wait_all()
        return np.concatenate([batches[start] for start in sorted(batches)])[: len(paths)]

    label(embed, *folders)


if __name__ == "__main__":
    main(*sys.argv[1:])
