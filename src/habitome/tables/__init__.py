"""Tables as people save them, read into checked text, numbers and outcomes."""

from habitome.tables.files import MAX_BYTES, MAX_CELLS, read_table
from habitome.tables.table import Table

__all__ = ["MAX_BYTES", "MAX_CELLS", "Table", "read_table"]
