"""Moving a fitted classifier onto the export of its model."""

from dataclasses import replace
from pathlib import Path

from hypermix_fast.engines.protocol import Engine
from hypermix_fast.prediction.examples import Examples
from hypermix_fast.prediction.state import State


def carried(state: State, engine: Engine) -> State:
    """The same fit on another engine. It needs only the saved features, so the photos may have moved."""
    support = replace(state.support, engine=engine)
    fitted = vars(state.support)  # Its cached properties are kept, so that nothing is fitted again.
    vars(support).update({name: fitted[name] for name in ("adaptation", "temperature") if name in fitted})
    return state._replace(support=support)


def without_folders(state: State) -> State:
    """An export gets shared, so it names each photo by its class and file name alone."""

    def renamed(examples: Examples) -> Examples:
        pairs = zip(examples.labels, examples.names, strict=True)
        return replace(
            examples, names=[f"{examples.classes[label]}/{Path(name).name}" for label, name in pairs]
        )

    examples, negatives = state.examples, state.lesson.negatives
    lesson = state.lesson._replace(examples=renamed(examples), negatives=negatives and renamed(negatives))
    return state._replace(lesson=lesson)
