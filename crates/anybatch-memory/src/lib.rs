//! Memory budgets, the planner that fits a step into one, and the pager that keeps it there.

pub mod allocator;
mod bytes;
mod error;
mod gauge;
pub mod host;
mod measure;
pub mod pager;
mod plan;
mod planner;
mod ranges;

pub use bytes::{Bytes, MIB};
pub use error::{Error, Result};
pub use gauge::{Gauge, HostGauge};
pub use measure::{Measurements, Phase, Probe, Profile, Workload, measure};
pub use plan::{Plan, Strategy};
pub use planner::{Request, plan};
