//! Whether each page is on the device, and moving it.

use std::collections::BTreeSet;
use std::ops::Range;

use super::history::{Life, Origin};
use super::{PageId, Storages, Traffic};
use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Device,
    Away,
}

/// Whether the step goes on during a transfer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pace {
    Background,
    Blocking,
}

pub(super) struct Page {
    pub(super) bytes: u64,
    pub(super) origin: Origin,
    pub(super) life: Life,
    pub(super) place: Place,
    pub(super) pinned: bool,
    /// Its key in the queue of its place. `None` while it may not be moved.
    next_use: Option<u64>,
    /// Whether it has an up-to-date copy off the device, or is getting one.
    has_copy: bool,
    is_arriving: bool,
}

impl Page {
    pub(super) fn new(bytes: u64, origin: Origin) -> Self {
        let (life, place) = (Life::default(), Place::Device);
        Self { bytes, origin, life, place, pinned: false, next_use: None, has_copy: false, is_arriving: false }
    }
}

pub(super) struct Pages {
    storages: Box<dyn Storages>,
    /// By [`PageId`]; `None` once freed.
    pub(super) all: Vec<Option<Page>>,
    /// For each [`Place`], its movable pages by next use.
    queues: [BTreeSet<(u64, PageId)>; 2],
    /// Bytes of the pages that are on their way back.
    pub(super) arriving: u64,
    pub(super) traffic: Traffic,
}

impl Pages {
    pub(super) fn new(storages: Box<dyn Storages>) -> Self {
        Self { storages, all: Vec::new(), queues: Default::default(), arriving: 0, traffic: Traffic::default() }
    }

    pub(super) fn page(&mut self, id: PageId) -> &mut Page {
        self.all[id].as_mut().expect("the page is live")
    }

    /// Makes a page movable, with its next use, or holds it where it is.
    pub(super) fn queue(&mut self, id: PageId, next_use: Option<u64>) {
        let page = self.all[id].as_mut().expect("the page is live");
        let queue = &mut self.queues[page.place as usize];
        if let Some(old) = std::mem::replace(&mut page.next_use, next_use) {
            queue.remove(&(old, id));
        }
        queue.extend(next_use.map(|next_use| (next_use, id)));
    }

    /// Of those on the device.
    pub(super) fn needed_last(&self) -> Option<PageId> {
        self.queues[Place::Device as usize].last().map(|&(_, id)| id)
    }

    /// Pages that are away and next needed within `times`, soonest first.
    pub(super) fn needed(&self, times: Range<u64>) -> impl Iterator<Item = PageId> {
        self.queues[Place::Away as usize].range((times.start, 0)..(times.end, 0)).map(|&(_, id)| id)
    }

    fn set_place(&mut self, id: PageId, place: Place) {
        let next_use = self.page(id).next_use;
        self.queue(id, None);
        self.page(id).place = place;
        self.queue(id, next_use);
    }

    /// Starts giving the page a copy, if it lacks one.
    pub(super) fn write(&mut self, id: PageId, pace: Pace) -> Result<()> {
        let Page { bytes, has_copy, .. } = *self.page(id);
        if !has_copy && self.storages.write(id)? {
            self.page(id).has_copy = true;
            self.traffic.written += bytes;
            self.traffic.waited_for += if pace == Pace::Blocking { bytes } else { 0 };
        }
        Ok(())
    }

    /// Takes the page off the device, and returns the bytes that this freed. One that cannot move leaves its queue.
    pub(super) fn evict(&mut self, id: PageId) -> Result<u64> {
        self.await_arrival(id)?;
        self.write(id, Pace::Blocking)?;
        if !(self.page(id).has_copy && self.storages.free(id)?) {
            self.queue(id, None);
            return Ok(0);
        }
        let life = &mut self.page(id).life;
        life.written_after.push(life.uses.len());
        self.set_place(id, Place::Away);
        Ok(self.page(id).bytes)
    }

    /// Starts bringing the page back, if it is away. Its copy stays valid.
    pub(super) fn read(&mut self, id: PageId, pace: Pace) -> Result<()> {
        let Page { bytes, place: Place::Away, .. } = *self.page(id) else { return Ok(()) };
        if !self.storages.read(id)? {
            self.queue(id, None);
            return Ok(());
        }
        self.set_place(id, Place::Device);
        self.page(id).is_arriving = true;
        self.arriving += bytes;
        self.traffic.read += bytes;
        self.traffic.waited_for += if pace == Pace::Blocking { bytes } else { 0 };
        Ok(())
    }

    fn await_arrival(&mut self, id: PageId) -> Result<()> {
        if std::mem::take(&mut self.page(id).is_arriving) {
            self.arriving -= self.page(id).bytes;
            self.storages.await_read(id)?;
        }
        Ok(())
    }

    /// Makes the page's bytes readable on the device.
    pub(super) fn restore(&mut self, id: PageId) -> Result<()> {
        self.read(id, Pace::Blocking).and_then(|()| self.await_arrival(id))
    }

    /// Call when the page's bytes are about to change.
    pub(super) fn drop_copy(&mut self, id: PageId) -> Result<()> {
        if std::mem::take(&mut self.page(id).has_copy) { self.storages.drop_copy(id) } else { Ok(()) }
    }

    pub(super) fn remove(&mut self, id: PageId) -> Result<Page> {
        self.await_arrival(id).and(self.drop_copy(id))?;
        self.queue(id, None);
        Ok(self.all[id].take().expect("the page is live"))
    }
}
