//! `anybatch doctor`: tests and times every strategy against plain PyTorch on one device.

mod checks;
mod report;
mod verdict;

use std::fs;
use std::io::{self, Write};

use anybatch_core::{Error, Result};
use anybatch_run::{Event, Observer, Runtime};
use clap::{ArgAction, Args, ValueEnum};
use nvml_wrapper::Nvml;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use self::checks::{Check, Precision, Strategy, name_of};
use self::report::{Report, Row};
use self::verdict::Figures;
use crate::devices;
use crate::machine::Machine;
use crate::selftest::SelfTest;

#[derive(Args)]
#[command(after_help = "\
Examples:
  anybatch doctor
  anybatch doctor --devices 1 --strategy offload page --precision fp16 --json")]
pub(crate) struct DoctorArgs {
    /// A GPU's index, or cpu [default: GPU 0 if there is one]
    #[arg(long, visible_alias = "device", value_name = "DEVICE", num_args = 1.., action = ArgAction::Set)]
    devices: Vec<String>,
    /// Check only these strategies
    #[arg(long, value_name = "NAME", num_args = 1.., value_delimiter = ',')]
    strategy: Vec<Strategy>,
    /// Check only these precisions
    #[arg(long, value_name = "NAME", num_args = 1.., value_delimiter = ',')]
    precision: Vec<Precision>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// What PyTorch says of itself and of the device.
#[derive(Deserialize)]
struct Environment {
    gpu: Option<Gpu>,
    threads: usize,
    platform: String,
    versions: Map<String, Value>,
    precisions: Vec<String>,
    memory_source: String,
}

#[derive(Deserialize)]
struct Gpu {
    name: String,
    total_bytes: u64,
}

/// In their usual order, and all of them if none was named.
fn chosen<T: ValueEnum + PartialEq>(named: &[T]) -> Vec<T> {
    T::value_variants().iter().filter(|each| named.is_empty() || named.contains(each)).cloned().collect()
}

fn cpu_name(threads: usize) -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim()));
    let plural = if threads == 1 { "" } else { "s" };
    format!("cpu ({}, {threads} thread{plural})", model.unwrap_or(std::env::consts::ARCH))
}

fn run_all(checks: &[Check], is_gpu: bool, selftest: &mut SelfTest<'_>, observer: &dyn Observer) -> Result<Vec<Row>> {
    let (mut rows, mut plain, total) = (Vec::new(), None::<Figures>, checks.len());
    for (done, check) in checks.iter().enumerate() {
        observer.on(Event::Progress { task: "checking", done, total });
        let is_plain = check.strategy == Strategy::Plain;
        let answer = match &plain {
            _ if is_plain => selftest.ask::<Figures>(&check.request(0)),
            Some(plain) => selftest.ask(&check.request(plain.step_bytes())),
            None => Err(Error::Failed("there is no plain step to compare with".into())),
        };
        if is_plain {
            plain = answer.as_ref().ok().cloned();
        }
        rows.push(match answer {
            Ok(found) => Row::measured(check, found, plain.as_ref().filter(|_| !is_plain), is_gpu),
            Err(Error::Failed(error)) => Row::unmeasured(check, error),
            Err(other) => return Err(other),
        });
    }
    observer.on(Event::Progress { task: "checking", done: total, total });
    Ok(rows)
}

impl DoctorArgs {
    /// If a check fails, the report is still the result, so it is printed before the error.
    pub(crate) fn run(&self, machine: &Machine, runtime: &dyn Runtime, observer: &dyn Observer) -> Result<String> {
        let [device] = &devices::choose(&self.devices, machine, None)?[..] else {
            return Err(Error::Refused("doctor checks one device at a time; run it once for each".into()));
        };
        let mut selftest = SelfTest::on(device, runtime);
        let Environment { gpu, threads, platform, versions, precisions, memory_source } =
            selftest.ask(&json!({ "method": "environment" }))?;
        let is_gpu = gpu.is_some();
        let (device, total_bytes) =
            gpu.map_or_else(|| (cpu_name(threads), machine.cpu.total_bytes), |gpu| (gpu.name, gpu.total_bytes));

        let (present, absent): (Vec<_>, Vec<_>) =
            chosen(&self.precision).into_iter().partition(|&precision| precisions.contains(&name_of(precision)));
        for precision in absent {
            observer.on(Event::Fact("note", &format!("{device} has no {}, so it is not checked", name_of(precision))));
        }
        let checks = checks::list(is_gpu, &present, &chosen(&self.strategy));
        if checks.is_empty() {
            return Err(Error::Refused(format!(
                "none of these checks applies to {device}; drop --strategy or --precision"
            )));
        }
        let checks = run_all(&checks, is_gpu, &mut selftest, observer)?;

        let own = ("anybatch".to_owned(), env!("CARGO_PKG_VERSION").into());
        let report = Report {
            ok: checks.iter().all(|row| row.ok),
            device,
            total_bytes,
            driver: Nvml::init().and_then(|nvml| nvml.sys_driver_version()).ok(),
            platform,
            versions: [own].into_iter().chain(versions).collect(),
            memory_source,
            checks,
        };
        let text =
            if self.json { serde_json::to_string(&report).expect("it has string keys") } else { report.to_string() };
        if report.ok {
            return Ok(text);
        }
        writeln!(io::stdout(), "{text}").ok();
        Err(Error::Failed(report.summary()))
    }
}
