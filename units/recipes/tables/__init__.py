"""The recipe for tables: an ensemble of small networks, trained at once, each without one fold."""

from .recipe import TableTrainer, is_tabular, table_recipe

__all__ = ["TableTrainer", "is_tabular", "table_recipe"]
