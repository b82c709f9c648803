"""Tables as people save them, read into checked text, numbers and outcomes."""

from habitome.tables.cells import as_text, name_key
from habitome.tables.files import read_table
from habitome.tables.table import Table

__all__ = ["Table", "as_text", "name_key", "read_table"]
