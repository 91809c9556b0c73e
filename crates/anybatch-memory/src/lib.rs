//! Memory budgets, the planner that fits a step into one, and the pager that keeps it there.

mod active_plan;
mod allocator;
mod bytes;
mod cache;
mod duration;
mod error;
mod gauge;
pub mod host;
mod measure;
mod out_of_memory;
pub mod pager;
mod plan;
mod planner;
mod profile;
mod ranges;

pub use active_plan::ActivePlan;
pub use allocator::Lease;
pub use bytes::{Bytes, MIB};
pub use cache::measure_once;
pub use duration::duration;
pub use error::{Error, Result};
pub use gauge::{Gauge, HostGauge};
pub use measure::{Measurements, PagingCosts, Phase, Probe, Workload, measure};
pub use out_of_memory::{may_have_other_causes, out_of_memory_cause};
pub use plan::{Method, Plan, Strategy};
pub use planner::{Request, plan};
pub use profile::{Call, Coupling, Profile, blocks_among};
