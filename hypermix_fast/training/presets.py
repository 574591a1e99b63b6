"""The recipes that `pretrain` knows by name."""

from dataclasses import replace

from hypermix_fast.training.pretrain_settings import PretrainSettings

PRESETS = {
    "quick": PretrainSettings(
        widths=(32, 64, 128, 256),
        pooling="early",
        epochs=3.5,
        batch_size=128,
        optimizer="muon",
        learning_rate=0.08,
        all_turns=False,
        small_share=0.5,
        label_smoothing=0.15,
        shift=0.5,
        reflect=True,
        jitter=0.0,
        mirror=True,
        validations=1,
    ),
    "best": PretrainSettings(
        widths=(48, 96, 192, 384),
        pooling="early",
        epochs=88,
        batch_size=256,
        optimizer="muon",
        learning_rate=0.08,
        all_turns=False,
        turned_share=0.5,
        small_share=0.5,
        label_smoothing=0.1,
        shift=0.75,
        reflect=True,
        jitter=0.2,
        mirror=True,
        validations=1,
    ),
    "paper": PretrainSettings(),
}

STUDENT = replace(
    PRESETS["quick"],
    epochs=20,
    optimizer="adamw",
    learning_rate=0.002,
    turned_share=1 / 6,
    small_share=0.0,
    label_smoothing=0.0,
    shift=1.0,
    jitter=0.4,
    mixup=0.5,
)
