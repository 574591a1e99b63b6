"""The paper's experiments and the default model's ablation, on any backbone."""
