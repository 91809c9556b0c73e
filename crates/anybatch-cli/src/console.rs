//! Shows a run on stderr: a bar on a terminal, and plain lines in a log.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anybatch_compat::command_line;
use anybatch_memory::Bytes;
use anybatch_run::recipe::Recipe;
use anybatch_run::{Event, FrameScores, Observer, Scores, StepRow, Worker, duration};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::Audience;

/// In a log, a step is reported at most this often, apart from the first and the last.
const LOG_EVERY: Duration = Duration::from_secs(20);
/// The weight of the newest step in the smoothed speed and loss.
const SMOOTHING: f64 = 0.2;

pub(crate) struct Console<'a> {
    audience: Option<&'a dyn Audience>,
    /// The command line without the program's name, if it is `train`.
    command: Option<&'a [OsString]>,
    is_asked_to_stop: AtomicBool,
    bar: ProgressBar,
    run: Mutex<Option<Run>>,
    /// When a pass that is not training began, or was last reported in a log.
    pass_logged: Mutex<Option<Instant>>,
    worker: Worker,
}

struct Run {
    /// Steps done before a resume.
    done: u64,
    steps: u64,
    epochs: u64,
    budget: u64,
    started: Instant,
    logged: Option<Instant>,
    /// Smoothed: seconds a step, and the loss.
    recent: Option<(f64, f64)>,
}

pub(crate) fn score(value: Option<f64>) -> String {
    value.map_or("  n/a".into(), |value| format!("{value:.3}"))
}

fn headline(scores: &Scores) -> String {
    let scores = match scores {
        Scores::Objects(scores) => scores,
        Scores::Frames(FrameScores { psnr, ssim, bicubic_psnr, bicubic_ssim }) => {
            return format!("PSNR {psnr:.2}  SSIM {ssim:.3}  (bicubic {bicubic_psnr:.2}, {bicubic_ssim:.3})");
        }
    };
    let pair = |stats: [Option<f64>; 12]| format!("AP {}  AP50 {}", score(stats[0]), score(stats[1]));
    let masks = scores.masks.as_ref().map(|masks| format!("  mask {}", pair(masks.stats)));
    pair(scores.boxes.stats) + &masks.unwrap_or_default()
}

impl Run {
    fn status(&mut self, row: &StepRow) -> String {
        let smooth = |old: f64, new: f64| if new.is_finite() { old + (new - old) * SMOOTHING } else { old };
        let now = (row.step_seconds + row.data_wait_seconds, row.loss);
        let (seconds, loss) = self.recent.map_or(now, |(seconds, loss)| (smooth(seconds, now.0), smooth(loss, now.1)));
        self.recent = Some((seconds, loss));
        // The whole run's pace, since it includes evaluation.
        let left =
            self.started.elapsed().as_secs_f64() / (row.step - self.done) as f64 * (self.steps - row.step) as f64;
        let speed = row.images as f64 / seconds;
        format!(
            "loss {loss:.3}  {speed:.*} img/s  {} of {}  {} left",
            if speed < 10.0 { 2 } else { 0 },
            Bytes(row.peak_bytes),
            Bytes(self.budget),
            duration(left)
        )
    }
}

/// The same arguments, for this run folder.
fn resume_command(arguments: &[OsString], run: &Path) -> String {
    let mut words: Vec<_> = arguments.iter().skip(1).map(|word| word.to_string_lossy()).collect();
    let mut operands = words.split_off(words.iter().position(|word| word == "--").unwrap_or(words.len()));
    if !words.iter().any(|word| word == "--out" || word.starts_with("--out=")) {
        words.extend(["--out".into(), run.to_string_lossy()]);
    }
    words.retain(|word| word != "--resume");
    words.push("--resume".into());
    words.append(&mut operands);
    command_line(words.iter().map(|word| &**word))
}

impl<'a> Console<'a> {
    pub(crate) fn new(worker: &Worker, audience: Option<&'a dyn Audience>) -> Self {
        let draws = worker.leads() && !audience.is_some_and(Audience::has_screen);
        Self {
            audience,
            command: None,
            is_asked_to_stop: AtomicBool::new(false),
            bar: if draws { ProgressBar::new(0) } else { ProgressBar::hidden() },
            run: Mutex::new(None),
            pass_logged: Mutex::new(None),
            worker: worker.clone(),
        }
    }

    pub(crate) fn resumes_by(&mut self, command: &'a [OsString]) {
        self.command = Some(command);
    }

    fn line(&self, text: &str) {
        match self.audience.filter(|audience| audience.has_screen()) {
            Some(audience) => audience.show(text),
            None => self.bar.suspend(|| writeln!(io::stderr(), "{text}").unwrap_or(())),
        }
    }

    fn tell_audience(&self, row: &impl Serialize) {
        let audience = self.audience.filter(|_| self.worker.leads());
        if audience.is_some_and(|audience| audience.hear(&serde_json::to_string(row).expect("rows have string keys"))) {
            self.is_asked_to_stop.store(true, Ordering::Relaxed);
        }
    }

    fn resumable(&self, run: &Path, step: u64) {
        let recipe = run.join("recipe.toml");
        let stored = Recipe::read(&recipe).map(|stored| stored.data).unwrap_or_default();
        let by_recipe = ["train".into(), stored.into(), "--recipe".into(), recipe.into()];
        self.line(&format!("saved    after step {step}"));
        self.line(&format!("resume   {}", resume_command(self.command.unwrap_or(&by_recipe), run)));
    }

    fn draw(&self, prefix: String, done: u64, total: u64) {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len}  {msg}").expect("a valid template");
        self.bar.set_style(style);
        self.bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        self.bar.set_prefix(prefix);
    }

    /// A log has no bar, so there a long download or prediction gets a line now and then.
    fn log_pass(&self, task: &str, done: usize, total: usize) {
        let mut logged = self.pass_logged.lock().expect("nothing panics while showing an event");
        if done == total {
            *logged = None;
        } else if logged.get_or_insert_with(Instant::now).elapsed() >= LOG_EVERY {
            self.line(&format!("{task} {done}/{total}"));
            *logged = Some(Instant::now());
        }
    }

    fn stepped(&self, run: &mut Run, row: &StepRow) {
        let (epoch, status) = (format!("epoch {}/{}", row.epoch, run.epochs), run.status(row));
        if !self.bar.is_hidden() {
            self.draw(epoch, row.step, run.steps);
            self.bar.set_message(status);
        } else if row.step == run.steps || run.logged.is_none_or(|logged| logged.elapsed() >= LOG_EVERY) {
            self.line(&format!("{epoch}  step {}/{}  {status}", row.step, run.steps));
            run.logged = Some(Instant::now());
        }
    }

    fn show(&self, event: Event<'_>) {
        let mut run = self.run.lock().expect("nothing panics while showing an event");
        match (event, run.as_mut()) {
            (Event::Trouble(text), _) if self.worker.ranks > 1 => {
                self.line(&format!("warning: worker {}: {text}", self.worker.rank));
            }
            _ if !self.worker.leads() => {}
            (Event::Fact(heading, text), _) => self.line(&format!("{heading:<8} {text}")),
            (Event::Warning(text) | Event::Trouble(text), _) => {
                self.line(&format!("warning: {}", text.trim_start_matches("warning: ")));
            }
            (Event::Progress { task, done, total }, None) if self.bar.is_hidden() => self.log_pass(task, done, total),
            (Event::Progress { done, total, .. }, None) if done == total => {
                self.bar.set_style(ProgressStyle::with_template("").expect("a valid template"));
                self.bar.force_draw();
            }
            (Event::Progress { task, done, total }, _) => self.draw(task.to_owned(), done as u64, total as u64),
            (Event::Started { done, steps, epochs, budget }, _) => {
                *run = Some(Run { done, steps, epochs, budget, started: Instant::now(), logged: None, recent: None });
                self.draw(format!("epoch 1/{epochs}"), done, steps);
            }
            (Event::Stepped(row), Some(run)) => self.stepped(run, row),
            (Event::Evaluated { row, is_best }, Some(run)) => self.line(&format!(
                "epoch {}/{}  step {}/{}  loss {:.3}  {}{}",
                row.epoch,
                run.epochs,
                row.step,
                run.steps,
                run.recent.map_or(f64::NAN, |(_, loss)| loss),
                headline(&row.eval),
                if is_best { "  best" } else { "" }
            )),
            (Event::Resumable { run, step }, _) => self.resumable(run, step),
            (Event::Stepped(_) | Event::Evaluated { .. }, None) => {}
        }
    }
}

impl Observer for Console<'_> {
    fn on(&self, event: Event<'_>) {
        self.show(event);
        match event {
            Event::Stepped(row) => self.tell_audience(row),
            Event::Evaluated { row, .. } => self.tell_audience(row),
            _ => {}
        }
    }

    fn wants_to_stop(&self) -> bool {
        self.is_asked_to_stop.load(Ordering::Relaxed)
    }
}

impl Drop for Console<'_> {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
