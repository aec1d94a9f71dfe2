"""The supported tasks. Each is a package with one `Task` subclass, registered in `TASKS`."""

from advstyle.tasks.base import TASKS, Task

__all__ = ["TASKS", "Task"]
