# The package's exports. `__init__.py` reads this file, and imports each when it is first used.

from .batch import Batch as Batch
from .batch import Ending as Ending
from .lines import read_lines as read_lines
from .results import BatchBusyError as BatchBusyError
from .results import Result as Result
from .results import Status as Status
from .results import read_results as read_results
from .results import write_predictions as write_predictions
from .task import Task as Task
from .watcher import Watcher as Watcher
