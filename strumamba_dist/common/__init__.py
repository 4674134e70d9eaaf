"""What every layer uses: errors, settings, storage and the console."""

# Where `strumamba ui` listens.
UI_PORT = 5000
