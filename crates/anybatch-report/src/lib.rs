//! What a run leaves to be looked at: one HTML file that needs no other, and TensorBoard's events.
//!
//! Both are made from the rows of `metrics.jsonl`, in memory that does not grow with the run. Names come from users'
//! files, so all text goes through `maud`, which escapes it, and the page forbids scripts.

mod chart;
mod compare;
mod curve;
mod diagnosis;
mod document;
mod events;
mod figure;
mod findings;
mod history;
mod matrix;
mod page;
mod table;

pub use compare::{Compared, Comparison, MOST_COMPARED};
pub use diagnosis::{Diagnosed, DiagnosisSection, Gallery, Inspected};
pub use document::is_own_page;
pub use events::Events;
pub use figure::{Figure, Outline, Thumbnail};
pub use findings::Finding;
pub use history::History;
pub use page::{Page, Training};
pub use table::Table;
