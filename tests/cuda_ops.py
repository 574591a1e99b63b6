# Ops that ONNX Runtime's CUDA provider has kernels for. Any other would run on the CPU, between two copies.
CUDA_OPS = {
    *("Add", "ArgMax", "AveragePool", "Cast", "Clip", "Concat", "ConstantOfShape", "Conv", "Div", "Equal"),
    *("Erf", "Exp", "Expand", "Gather", "Gemm", "GreaterOrEqual", "Identity", "LayerNormalization"),
    *("LeakyRelu", "LessOrEqual", "Log", "MatMul", "MaxPool", "Mul", "Neg", "Pad", "Pow", "Range"),
    *("ReduceL2", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceSum", "Relu", "Reshape"),
    *("ScatterElements", "Shape", "Slice", "Softmax", "Split", "Sqrt", "Squeeze", "Sub", "Transpose"),
    *("Unsqueeze", "Where", "Reciprocal", "Tanh"),
}
