//! What a run leaves to be looked at: one HTML file that needs no other, and TensorBoard's events.
//!
//! Both are made from the rows of `metrics.jsonl`, in memory that does not grow with the run. Names come from users'
//! files, so all text goes through `maud`, which escapes it, and the page forbids scripts.

mod chart;
mod curve;
mod events;
mod figure;
mod history;
mod page;

pub use events::Events;
pub use figure::{Figure, Outline, Thumbnail};
pub use history::History;
pub use page::Page;
