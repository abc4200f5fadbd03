"""Run a decoder a step at a time: its states, its loop, sampling and drafts."""
