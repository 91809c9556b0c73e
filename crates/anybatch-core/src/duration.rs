//! Times as people read them.

pub fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        _ if seconds < 0.095 => format!("{:.0}ms", seconds * 1000.0),
        ..10 => format!("{seconds:.1}s"),
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}
