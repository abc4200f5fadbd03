"""Run a bundle. Nothing here imports a build step."""
