"""The tasks that Inlay has."""

from inlay.bundle.folder import Bundle
from inlay.errors import InputError
from inlay.plugins import discover
from inlay.tasklib.task import Task


def tasks() -> list[Task]:
    return discover("inlay.tasks", "TASK")


def task_of(bundle: Bundle) -> Task:
    name = bundle.manifest.task.name
    for task in tasks():
        if task.name == name:
            return task
    raise InputError(f'{bundle.folder} is for the task "{name}", which this Inlay does not have.', "upgrade Inlay")
