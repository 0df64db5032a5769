"""The renderers, which turn the data of a report or an estimate into text, tables and files' contents."""
