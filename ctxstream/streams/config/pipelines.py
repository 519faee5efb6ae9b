"""Build the pipelines that the configuration names, loading plugins by entry point or import path."""

import pkgutil
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

import ctxstream.processors
from ctxstream.processors import BaseProcessor, ConfigError, ContextEngine
from ctxstream.processors.engine.presets import PIPELINES
from ctxstream.processors.settings.validation import did_you_mean
from ctxstream.streams.config.service import PipelineConfig, ProcessorRef

_BUILT_IN = {
    name: kind
    for name in ctxstream.processors.__all__
    if isinstance(kind := getattr(ctxstream.processors, name), type)
    and issubclass(kind, BaseProcessor)
    and not kind.__abstractmethods__
}


def build_engines(pipelines: Mapping[str, PipelineConfig]) -> dict[str, ContextEngine]:
    """Raises `ConfigError` with the problems of all pipelines."""
    engines = {name: build() for name, build in PIPELINES.items()}
    problems = []
    for name, pipeline in pipelines.items():
        engines[name], found = ContextEngine(), list[str]()
        for step in pipeline.processors:
            try:
                _add(engines[name], step)
            except ConfigError as error:
                found += error.problems
        problems += [f"pipelines.{name}: {problem}" for problem in found or engines[name].validate().errors]
    if problems:
        raise ConfigError(*problems)
    return engines


def names_plugins(pipelines: Mapping[str, PipelineConfig]) -> bool:
    steps = (step for pipeline in pipelines.values() for step in pipeline.processors)
    return any(step.use not in _BUILT_IN and step.use not in PIPELINES for step in steps)


def _add(engine: ContextEngine, step: ProcessorRef) -> None:
    if step.use in PIPELINES:
        preset = PIPELINES[step.use]()
        engine.incremental = engine.incremental and preset.incremental
        for processor in preset.processors:
            engine.add(processor)
        return
    try:
        processor = _factory(step.use)(**step.options)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"{step.use} cannot be loaded: {type(error).__name__}: {error}") from None
    if not isinstance(processor, BaseProcessor):
        raise ConfigError(f"{step.use} is not a processor: it made a {type(processor).__name__}")
    engine.add(processor.configured(name=step.name, on_error=step.on_error, timeout=step.timeout), before=step.before)


def _factory(reference: str) -> Any:
    if reference in _BUILT_IN:
        return _BUILT_IN[reference]
    installed = entry_points(group="ctxstream.processors")
    if reference in installed.names:
        return installed[reference].load()
    if ":" in reference or "." in reference:
        return pkgutil.resolve_name(reference)
    hint = did_you_mean(reference, [*_BUILT_IN, *PIPELINES, *installed.names])
    raise ConfigError(f"{reference} is not a built-in processor, an installed plugin or a module:Class path{hint}")
