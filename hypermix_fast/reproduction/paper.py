"""The figures published in "HyperMix" (Mehta et al., WACV 2024), in percent."""

from typing import Any

from hypermix_fast.training.settings import train_settings

Published = dict[str, tuple[float, ...]]

# Accuracy, AUROC and FPR@90 at 5 shots, then at 10.
_TABLE_1: dict[str, Published] = {
    "CIFAR-FS": {
        "Fine-tune MSP": (80.38, 72.00, 75.20, 85.04, 74.30, 71.25),
        "ProtoNet MSP": (80.09, 75.42, 66.42, 83.56, 75.55, 67.72),
        "ProtoNet ODIN": (80.09, 75.31, 66.69, 83.56, 75.39, 67.90),
        "ProtoNet DM": (80.09, 66.24, 77.43, 83.56, 68.03, 79.69),
        "ProtoNet OEC": (76.45, 74.32, 67.84, 80.86, 74.40, 66.00),
        "ProtoNet OE": (78.31, 73.13, 68.61, 81.01, 74.14, 68.68),
        "MSP": (78.89, 78.38, 57.65, 81.58, 81.42, 54.19),
        "Entropy": (78.89, 69.67, 70.33, 81.58, 71.92, 69.02),
        "ODIN": (78.89, 78.73, 56.42, 81.58, 81.83, 52.95),
        "DM": (78.89, 63.67, 80.06, 81.58, 67.48, 76.23),
        "pNML": (78.89, 60.41, 78.53, 81.58, 66.43, 72.56),
        "OEC": (77.51, 79.11, 56.86, 80.61, 82.06, 53.19),
        "OE": (79.46, 81.68, 55.21, 81.69, 83.14, 52.16),
        "ParamMix": (78.45, 79.24, 57.12, 81.22, 82.23, 52.33),
        "OOE-Mix": (80.88, 81.11, 56.38, 83.46, 84.08, 50.97),
        "HyperMix": (81.33, 82.43, 53.69, 83.79, 83.20, 50.66),
    },
    "miniImageNet": {
        "MSP": (72.13, 72.70, 69.97, 75.15, 75.24, 66.40),
        "Entropy": (72.13, 62.73, 79.64, 75.15, 71.92, 69.02),
        "ODIN": (72.13, 72.86, 68.84, 75.15, 75.45, 65.94),
        "DM": (72.13, 61.00, 83.71, 75.15, 63.58, 81.71),
        "pNML": (72.13, 56.32, 85.94, 75.15, 62.11, 83.15),
        "OEC": (71.11, 72.81, 68.61, 73.94, 75.01, 64.94),
        "OE": (72.64, 73.81, 68.78, 75.81, 74.84, 65.46),
        "ParamMix": (71.52, 73.87, 69.14, 74.99, 75.46, 65.69),
        "OOE-Mix": (73.95, 74.75, 66.62, 78.25, 76.66, 64.55),
        "HyperMix": (74.38, 75.03, 65.57, 77.81, 77.50, 63.15),
    },
}
# Accuracy, AUROC and FPR@90 with INE-OOE outliers, then with INE-INE.
_TABLE_2: dict[str, Published] = {
    "CIFAR-FS": {
        "ParamMix": (80.44, 80.61, 55.94, 81.61, 65.93, 83.03),
        "OOE-Mix": (84.24, 83.47, 52.60, 84.13, 61.03, 87.86),
        "HyperMix": (84.51, 83.43, 50.59, 84.46, 62.00, 86.41),
    },
}
# AUROC and FPR@90 at 10, 20, 30 and 40% noise.
_TABLE_3: dict[str, Published] = {
    "CIFAR-FS": {
        "MSP": (79.93, 57.15, 77.35, 62.28, 72.17, 70.11, 63.88, 78.42),
        "Entropy": (71.61, 69.16, 70.68, 71.92, 67.93, 76.56, 63.28, 81.49),
        "ODIN": (80.33, 55.69, 77.79, 60.88, 72.56, 68.98, 64.08, 77.73),
        "DM": (63.52, 80.92, 60.33, 83.63, 57.40, 85.60, 54.79, 87.11),
        "pNML": (62.77, 74.40, 60.64, 75.56, 59.81, 78.61, 57.12, 80.04),
        "OE": (81.60, 56.71, 78.46, 63.59, 72.70, 71.95, 64.55, 79.39),
        "OEC": (81.05, 57.68, 76.19, 64.17, 71.11, 74.46, 61.97, 80.09),
        "ParamMix": (81.02, 55.28, 78.74, 60.16, 73.80, 67.94, 65.10, 77.32),
        "HyperMix": (81.94, 53.67, 79.69, 58.80, 74.87, 67.00, 66.36, 76.46),
    },
    "miniImageNet": {
        "MSP": (73.75, 68.16, 71.04, 71.97, 66.77, 77.01, 60.13, 82.80),
        "Entropy": (63.03, 79.87, 62.12, 81.38, 60.32, 83.28, 57.38, 85.58),
        "ODIN": (73.99, 67.80, 71.23, 71.62, 66.87, 76.81, 60.19, 82.78),
        "DM": (60.40, 84.69, 57.71, 86.61, 55.41, 87.80, 53.32, 88.77),
        "pNML": (59.78, 84.03, 58.60, 85.08, 56.79, 86.31, 53.43, 87.21),
        "OE": (73.09, 67.90, 70.30, 72.31, 65.87, 77.39, 59.64, 82.69),
        "OEC": (73.61, 68.08, 69.94, 71.59, 65.46, 78.46, 60.22, 82.17),
        "ParamMix": (73.46, 67.47, 70.88, 71.17, 66.03, 76.85, 59.83, 81.80),
        "HyperMix": (76.02, 65.22, 74.09, 70.61, 69.67, 75.03, 62.55, 81.80),
    },
}
IMAGE_SIZES = {"CIFAR-FS": 32, "miniImageNet": 84}
TABLES = {"table1": _TABLE_1, "table2": _TABLE_2, "table3": _TABLE_3}

# Table 4: the candidates.
ODIN_EPSILONS, ODIN_TEMPERATURES = (0.2, 0.02, 0.002), (0.1, 1.0, 10.0)
GRIDS: dict[str, tuple[str, str, list[float] | list[tuple[float, float]]]] = {
    "OE": ("oe", "outlier_weight", [0.1, 1.0, 10.0]),
    "ParamMix": ("parammix", "param_mix", [(a, b) for a in (0.1, 1.0, 2.0) for b in (5.0, 10.0, 20.0)]),
    "OOE-Mix": ("ooemix", "ooe_mix", [(a, b) for a in (1.0, 10.0, 20.0) for b in (1.0, 10.0, 20.0)]),
}


def choices(benchmark: str | None, n_shot: int) -> dict[str, Any]:
    """Table 4: what the paper chose for each method. There is nothing for other data than its own."""
    if benchmark is None:
        return {}
    preset = train_settings("paper", IMAGE_SIZES[benchmark], {})
    chosen = {row: getattr(preset, setting) for row, (_, setting, _) in GRIDS.items()}
    return chosen | {"ODIN": (10.0 if n_shot == 10 else 1.0, 0.002)}
