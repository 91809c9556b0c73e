//! Everything that decides a run's result, and nothing about where it runs. `docs/recipe.md` explains each key.

mod check;
mod choices;
mod defaults;
mod family;
mod keys;
mod recipe;
mod registry;
mod schedule;
mod selection;
mod spec;
#[cfg(test)]
mod tests;
mod values;

pub use choices::{AugmentPreset, Choices};
pub use defaults::{Facts, Holds};
pub use keys::FORMAT_VERSION;
pub use recipe::{Augment, Eval, MOST_DETECTIONS, Mark, Recipe};
pub use registry::{ModelCode, built_in, default_model, listed, names_code, suggestion, unsupported};
pub use schedule::{Interval, Length, Rates, rates};
pub use selection::Selection;
pub use spec::{Architecture, ExportFormat, Input, Nms, Resize, Spec, TaskName, Weights};
pub use values::{Degradation, ImageSize, LrSchedule, Optimizer, Precision, Span, word};
