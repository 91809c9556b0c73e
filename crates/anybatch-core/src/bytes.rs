//! Memory sizes as people write and read them.

use std::fmt;
use std::str::FromStr;

pub const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub u64);

impl Bytes {
    /// A value for `--memory` that is at least this size.
    pub fn as_flag(self) -> String {
        format!("{}MiB", self.0.div_ceil(MIB))
    }
}

impl FromStr for Bytes {
    type Err = String;

    /// `GB` is decimal. `GiB` and a bare `G` are binary, as in Docker and Slurm.
    fn from_str(text: &str) -> Result<Self, String> {
        let advice = || format!("`{text}` is not a memory size; write it like 3GiB, 3G or 3000MB");
        let trimmed = text.trim();
        let (number, unit) = trimmed.split_at(trimmed.find(char::is_alphabetic).ok_or_else(advice)?);
        let unit = unit.to_ascii_lowercase();
        let power = "bkmgt".find(|prefix| unit.starts_with(prefix)).ok_or_else(advice)?;
        let base: f64 = match (&unit[1..], power) {
            ("", _) | ("i" | "ib", 1..) => 1024.0,
            ("b", 1..) => 1000.0,
            _ => return Err(advice()),
        };
        let bytes = number.trim().parse::<f64>().map_err(|_| advice())? * base.powi(power as i32);
        if (1.0..1e18).contains(&bytes) { Ok(Self(bytes.round() as u64)) } else { Err(advice()) }
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mebibytes = self.0 as f64 / MIB as f64;
        match mebibytes {
            ..1024.0 => write!(f, "{mebibytes:.0} MiB"),
            ..10_240.0 => write!(f, "{:.2} GiB", mebibytes / 1024.0),
            ..1_048_576.0 => write!(f, "{:.1} GiB", mebibytes / 1024.0),
            _ => write!(f, "{:.1} TiB", mebibytes / 1_048_576.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_binary_and_decimal_units() {
        for (text, bytes) in [
            ("3GiB", 3 << 30),
            ("3G", 3 << 30),
            ("3Gi", 3 << 30),
            ("1.5 gib", 3 << 29),
            ("3000MB", 3_000_000_000),
            ("512b", 512),
        ] {
            assert_eq!(text.parse(), Ok(Bytes(bytes)), "{text}");
        }
    }

    #[test]
    fn refuses_what_it_would_have_to_guess() {
        for text in ["8", "", "GiB", "-1G", "0G", "2 gigs", "1,5G", "2Г", "nanG", "1bb"] {
            assert!(text.parse::<Bytes>().unwrap_err().contains("3GiB"), "{text}");
        }
    }

    #[test]
    fn a_suggested_flag_is_never_too_small() {
        assert_eq!(Bytes(5 * MIB + 1).as_flag(), "6MiB");
    }
}
