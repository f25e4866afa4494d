"""The one vocabulary: numbers as text, findings, and the wording of each."""
