"""An exported backbone in an ONNX Runtime session with default options, and buffers that are made once."""

import numpy as np
import onnxruntime as ort

_PROVIDERS = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}


class DefaultSession:
    def __init__(self, path, device, batch_shape, width):
        self.session = ort.InferenceSession(path, providers=[_PROVIDERS[device]], enable_fallback=False)
        assert self.session.get_providers()[0] == _PROVIDERS[device]
        self.size, self.width = batch_shape[0], width
        self.images = ort.OrtValue.ortvalue_from_shape_and_type(batch_shape, np.uint8, device, 0)
        self.features = ort.OrtValue.ortvalue_from_shape_and_type((self.size, width), np.float32, device, 0)
        self.binding = self.session.io_binding()
        self.binding.bind_ortvalue_input("images", self.images)
        self.binding.bind_ortvalue_output("features", self.features)

    def embed(self, images):
        """From uint8 on the host to features on the host. The images fill whole batches."""
        features = np.empty((len(images), self.width), np.float32)
        for start in range(0, len(images), self.size):
            self.images.update_inplace(images[start : start + self.size])
            self.session.run_with_iobinding(self.binding)
            features[start : start + self.size] = self.features.numpy()
        return features
