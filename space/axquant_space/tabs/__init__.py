"""One module for each tab: its controls and what they do."""
