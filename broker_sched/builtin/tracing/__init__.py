"""The plugin that makes OpenTelemetry spans. The core carries a trace's context without it."""
