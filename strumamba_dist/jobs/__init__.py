"""The jobs that users start: configuration and wiring."""
