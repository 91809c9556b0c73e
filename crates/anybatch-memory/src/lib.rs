//! Memory budgets, the planner that fits a step into one, and the pager that keeps it there.

mod active_plan;
mod allocator;
mod cache;
#[cfg(any(test, feature = "example"))]
pub mod example;
mod gauge;
pub mod host;
mod live;
mod measure;
mod out_of_memory;
pub mod pager;
mod plan;
mod planner;
mod profile;
mod ranges;
mod speeds;
pub mod trace;

pub use active_plan::{ActivePlan, Executor};
pub use allocator::{Lease, trim};
use anybatch_core::{Bytes, Error, MIB, Result};
pub use cache::measure_once;
pub use gauge::{Gauge, HostGauge};
pub use live::{LiveBudget, Shortage, Traces};
pub use measure::{Phase, Probe, STAGES, Workload, measure};
pub use out_of_memory::out_of_memory_cause;
pub use plan::{Check, Method, Plan, Segment, Strategy};
pub use planner::{LONGEST_REBUILD, Request, plan, rough_plan};
pub use profile::{Coupling, Measurements, Profile};
pub use ranges::FreeRanges;
pub use speeds::Speeds;
