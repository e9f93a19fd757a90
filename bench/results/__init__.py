"""Figures from the answers: summed up, stored, printed and drawn."""
