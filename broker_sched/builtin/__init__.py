"""Plugins that ship with the package. They use only the public API, as a third party would."""
