"""The plugin that supplies the task `http.request`."""
