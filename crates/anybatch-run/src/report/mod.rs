//! Listens to a run, and keeps its report and its TensorBoard events up to date.

pub(crate) mod files;

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{fs, io};

use anybatch_report::{DiagnosisSection, Events, Figure, Page};
use serde_json::{Value, json};

use crate::events::{Event, Observer};
use crate::store::REPORT;

const REFRESH: Duration = Duration::from_secs(30);
const MOST_WARNINGS: usize = 200;
const BATCHES_SHOWN: usize = 3;

/// Passes every event on.
pub(crate) struct Journal<'a> {
    observer: &'a dyn Observer,
    started: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    page: Page,
    /// Only the leader has any.
    files: Option<Files>,
}

struct Files {
    folder: PathBuf,
    events: Events,
    /// In the rows of earlier processes.
    earlier_seconds: f64,
    refreshed: Option<Instant>,
    has_failed: bool,
}

impl<'a> Journal<'a> {
    pub(crate) fn new(observer: &'a dyn Observer) -> Self {
        Self { observer, started: Instant::now(), state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics while writing the report")
    }

    /// Begins to write, from the rows that the folder has.
    pub(crate) fn open(&self, folder: &Path, recipe: String, done: u64) {
        let open = |State { page, files: own }: &mut State| {
            page.history = files::history_of(folder)?;
            page.title = folder.file_name().unwrap_or(folder.as_os_str()).to_string_lossy().into_owned();
            page.recipe = recipe;
            let (events, earlier_seconds) = (Events::create(folder, done)?, page.history.seconds());
            *own =
                Some(Files { folder: folder.to_owned(), events, earlier_seconds, refreshed: None, has_failed: false });
            Ok(())
        };
        open(&mut self.state()).unwrap_or_else(|error| self.complain(folder, &error));
    }

    /// `figures` is called only for the first few steps of this process.
    pub(crate) fn show_batch(&self, step: u64, figures: impl FnOnce() -> Vec<Figure>) {
        let State { page, files } = &mut *self.state();
        let batches = &mut page.training.get_or_insert_default().batches;
        if files.is_some() && batches.len() < BATCHES_SHOWN {
            batches.push((step, figures()));
        }
    }

    /// That of the best weights stays. `section` is called only if it will be shown.
    pub(crate) fn show_diagnosis(&self, is_best: bool, section: impl FnOnce() -> Option<DiagnosisSection>) {
        let State { page, files } = &mut *self.state();
        if files.is_some() && (is_best || page.diagnosis.is_none()) {
            page.diagnosis = section();
        }
    }

    /// For a command that writes its own page, with the facts and warnings so far.
    pub(crate) fn into_page(self) -> Page {
        std::mem::take(&mut self.state().page)
    }

    pub(crate) fn show_comparisons(&self, step: u64, comparisons: Vec<Vec<Figure>>) {
        self.state().page.comparisons = (format!("after step {step}"), comparisons);
    }

    pub(crate) fn close(&self, ending: String) {
        self.state().page.ending = Some(ending);
        self.write(None);
    }

    fn complain(&self, folder: &Path, error: &io::Error) {
        let message = format!("cannot write the report in {}: {error}; training continues", folder.display());
        self.observer.on(Event::Warning(&message));
    }

    fn write(&self, row: Option<&Value>) {
        let State { page, files: Some(files) } = &mut *self.state() else { return };
        let logged = row.inspect(|row| page.history.add(row)).map_or(Ok(()), |row| files.events.add(row));
        let mut refresh = || {
            // A process that has done nothing has no pictures, and leaves the report that has.
            let is_idle = row.is_none() && files.refreshed.is_none() && files.folder.join(REPORT).exists();
            if is_idle || row.is_some() && files.refreshed.is_some_and(|last| last.elapsed() < REFRESH) {
                return Ok(());
            }
            files.refreshed = Some(Instant::now());
            let accounted = page.history.seconds() - files.earlier_seconds;
            page.training.get_or_insert_default().other_seconds =
                (self.started.elapsed().as_secs_f64() - accounted).max(0.0);
            let partial = files.folder.join(format!("{REPORT}.partial"));
            let written =
                fs::write(&partial, page.html()).and_then(|()| fs::rename(&partial, files.folder.join(REPORT)));
            written.inspect_err(|_| drop(fs::remove_file(&partial)))
        };
        if let (Err(error), false) = (refresh().and(logged), files.has_failed) {
            files.has_failed = true;
            self.complain(&files.folder, &error);
        }
    }
}

impl Observer for Journal<'_> {
    fn on(&self, event: Event<'_>) {
        match event {
            Event::Fact(heading, text) => self.state().page.facts.push((heading.to_owned(), text.to_owned())),
            Event::Warning(text) | Event::Trouble(text) => {
                let page = &mut self.state().page;
                // This fact comes once the data has been checked.
                let is_checked = page.facts.iter().any(|(heading, _)| heading == "data");
                let list = if is_checked { &mut page.warnings } else { &mut page.data_findings };
                list.extend((list.len() < MOST_WARNINGS).then(|| text.trim_start_matches("warning: ").to_owned()));
            }
            Event::Started { steps, budget, .. } => {
                let page = &mut self.state().page;
                let training = page.training.get_or_insert_default();
                (training.steps, training.budget) = (steps, budget);
            }
            Event::Stepped(row) => self.write(Some(&json!(row))),
            Event::Evaluated { row, .. } => self.write(Some(&json!(row))),
            Event::Progress { .. } | Event::Resumable { .. } => {}
        }
        self.observer.on(event);
    }

    fn wants_to_stop(&self) -> bool {
        self.observer.wants_to_stop()
    }
}
