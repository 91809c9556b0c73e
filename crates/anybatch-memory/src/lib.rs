//! Memory budgets, the planner and the pager.
