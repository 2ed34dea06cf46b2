"""Readers for text tables and Excel workbooks.

A table is read in these steps:

1. `lines` indexes the lines of the text. `workbook` first formats a worksheet as tab-separated text.
2. `layout` infers the first row, the width and the column types from a sample of the lines, and `header` finds the
   column names.
3. `columns` converts the requested columns to numbers, with `bulk` as its fast path.
4. `table_start`, `table_end` and `skipped_lines` check that no line was misclassified as a row or as surrounding text.

`table` selects the layouts to try, and `interpretation` runs steps 3 and 4 for one of them. A file that can be read in
two ways is rejected, with a message that gives the setting for each.
"""
