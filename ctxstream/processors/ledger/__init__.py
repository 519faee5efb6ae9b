"""Rendered exchanges and their token counts."""
