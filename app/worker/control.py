"""Runs the front process's commands on one rank."""

from ..errors import StartupError
from ..protocol import Command, Done, DropAdapter, LoadAdapter
from .startup import LoadedModel
from .updates import Updates


class Commands:
    def __init__(self, model: LoadedModel) -> None:
        self._model, self._updates = model, Updates(model)

    def __call__(self, command: Command) -> Done:
        """A StartupError means that nothing has changed. Any other ends the worker."""
        try:
            self._run(command)
        except StartupError as error:
            return Done(str(error))
        except NotImplementedError as error:
            return Done(str(error), needs_restart=True)
        return Done()

    def _run(self, command: Command) -> None:
        match command:
            case LoadAdapter() | DropAdapter():
                if not (adapters := self._model.runner.adapters):
                    raise StartupError("Only native models that write text take adapters.")
                adapters.run(command)
            case _:
                self._updates.run(command)
