//! Where each page's bytes are, and moving them: device, then host memory, then the file.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::path::PathBuf;

use super::history::{Life, Origin};
use super::store::{self, Direction, Store, Ticket, Transfer};
use super::{PageId, Storages, Traffic};
use crate::{Result, allocator};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Device,
    /// Beside a device with memory of its own. On unified memory, pages go straight to the file.
    Host,
    File,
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
    /// The offset of an up-to-date copy in the file.
    copy: Option<u64>,
    transfer: Option<(Direction, Ticket)>,
}

impl Page {
    pub(super) fn new(bytes: u64, origin: Origin, pinned: bool) -> Self {
        let life = Life::default();
        Self { bytes, origin, life, place: Place::Device, pinned, next_use: None, copy: None, transfer: None }
    }

    pub(super) fn is_in_transit(&self) -> bool {
        self.transfer.is_some()
    }
}

pub(super) struct Tiers {
    storages: Box<dyn Storages>,
    /// By [`PageId`]; `None` once freed.
    pub(super) pages: Vec<Option<Page>>,
    /// For each [`Place`], its movable pages by next use.
    queues: [BTreeSet<(u64, PageId)>; 3],
    /// `None` on unified memory.
    host_limit: Option<u64>,
    host_bytes: u64,
    folder: PathBuf,
    store: Option<Store>,
    in_flight: VecDeque<PageId>,
    /// Bytes of the reads that are under way.
    arriving: u64,
    pub(super) traffic: Traffic,
}

impl Tiers {
    pub(super) fn new(storages: Box<dyn Storages>, host_limit: Option<u64>, folder: PathBuf) -> Self {
        Self {
            storages,
            pages: Vec::new(),
            queues: Default::default(),
            host_limit,
            host_bytes: 0,
            folder,
            store: None,
            in_flight: VecDeque::new(),
            arriving: 0,
            traffic: Traffic::default(),
        }
    }

    pub(super) fn page(&mut self, id: PageId) -> &mut Page {
        self.pages[id].as_mut().expect("the page is live")
    }

    /// Makes a page movable, with its next use, or holds it where it is.
    pub(super) fn queue(&mut self, id: PageId, next_use: Option<u64>) {
        let page = self.pages[id].as_mut().expect("the page is live");
        let queue = &mut self.queues[page.place as usize];
        if let Some(old) = std::mem::replace(&mut page.next_use, next_use) {
            queue.remove(&(old, id));
        }
        queue.extend(next_use.map(|next_use| (next_use, id)));
    }

    pub(super) fn needed_last(&self, place: Place) -> Option<PageId> {
        self.queues[place as usize].last().map(|&(_, id)| id)
    }

    /// Pages of `place` that are next needed within `times`, soonest first.
    pub(super) fn needed(&self, place: Place, times: std::ops::Range<u64>) -> impl Iterator<Item = PageId> {
        self.queues[place as usize].range((times.start, 0)..(times.end, 0)).map(|&(_, id)| id)
    }

    fn set_place(&mut self, id: PageId, place: Place) {
        let Page { next_use, bytes, place: from, .. } = *self.page(id);
        self.queue(id, None);
        self.page(id).place = place;
        self.queue(id, next_use);
        self.host_bytes += if place == Place::Host { bytes } else { 0 };
        self.host_bytes -= if from == Place::Host { bytes } else { 0 };
    }

    /// Where the file's transfers start and end.
    pub(super) fn beside_file(&self) -> Place {
        if self.host_limit.is_some() { Place::Host } else { Place::Device }
    }

    /// Bytes that a gauge may not see yet, since memory outside the tensor pool is resident only once it is filled.
    pub(super) fn arriving_on_device(&self) -> u64 {
        if self.host_limit.is_some() || allocator::is_pooling() { 0 } else { self.arriving }
    }

    fn store(&mut self) -> Result<&mut Store> {
        if self.store.is_none() {
            self.store = Some(Store::create(&self.folder)?);
        }
        Ok(self.store.as_mut().expect("just created"))
    }

    fn transfer(&mut self, id: PageId, transfer: Transfer, pace: Pace) -> Result<()> {
        let direction = transfer.direction;
        match direction {
            Direction::Write => self.traffic.written += transfer.bytes,
            Direction::Read => {
                self.traffic.read += transfer.bytes;
                self.arriving += transfer.bytes;
            }
        }
        if pace == Pace::Background {
            let ticket = self.store()?.start(transfer);
            self.page(id).transfer = Some((direction, ticket));
            self.in_flight.push_back(id);
            return Ok(());
        }
        self.traffic.waited_for += transfer.bytes;
        let outcome = self.store()?.run(&transfer);
        self.conclude(id, direction, outcome)
    }

    fn conclude(&mut self, id: PageId, direction: Direction, outcome: io::Result<()>) -> Result<()> {
        match direction {
            Direction::Read => self.arriving -= self.page(id).bytes,
            Direction::Write if outcome.is_err() => self.drop_copy(id),
            Direction::Write => {}
        }
        self.storages.let_go(id)?;
        outcome.map_err(|error| store::failure(&self.folder, &error))
    }

    /// Waits for the page's transfer, if it has one.
    pub(super) fn settle(&mut self, id: PageId) -> Result<()> {
        let Some((direction, ticket)) = self.page(id).transfer.take() else { return Ok(()) };
        self.in_flight.retain(|&other| other != id);
        self.conclude(id, direction, ticket.wait())
    }

    /// Concludes the oldest transfers, as far as they are done.
    pub(super) fn reap(&mut self) -> Result<()> {
        while let Some(&id) = self.in_flight.front()
            && let Some((direction, ticket)) = &self.page(id).transfer
            && let (direction, Some(outcome)) = (*direction, ticket.poll())
        {
            self.in_flight.pop_front();
            self.page(id).transfer = None;
            self.conclude(id, direction, outcome)?;
        }
        Ok(())
    }

    /// Gives the page a copy in the file, if it lacks one and its bytes are in host memory.
    pub(super) fn write(&mut self, id: PageId, pace: Pace) -> Result<()> {
        let Page { bytes, copy, place, .. } = *self.page(id);
        if copy.is_some() || place != self.beside_file() {
            return Ok(());
        }
        // Creating the file can fail, which must not leave the page held.
        self.store()?;
        let Some(address) = self.storages.hold(id)? else { return Ok(()) };
        let offset = self.store()?.take(bytes);
        self.page(id).copy = Some(offset);
        self.transfer(id, Transfer { direction: Direction::Write, address, bytes, offset }, pace)
    }

    /// Moves the page to the file, and returns whether it could. One that cannot move leaves its queue.
    fn spill(&mut self, id: PageId) -> Result<bool> {
        self.settle(id)?;
        self.write(id, Pace::Blocking)?;
        let freed = self.page(id).copy.is_some() && self.storages.free(id)?;
        if freed {
            let life = &mut self.page(id).life;
            life.written_after.push(life.uses.len());
            self.set_place(id, Place::File);
        } else {
            self.queue(id, None);
        }
        Ok(freed)
    }

    /// Takes the page off the device, and returns the bytes that this freed.
    pub(super) fn evict(&mut self, id: PageId) -> Result<u64> {
        let bytes = self.page(id).bytes;
        let Some(host_limit) = self.host_limit else {
            return Ok(if self.spill(id)? { bytes } else { 0 });
        };
        if !self.storages.to_host(id)? {
            self.queue(id, None);
            return Ok(0);
        }
        self.traffic.to_host += bytes;
        self.set_place(id, Place::Host);
        while self.host_bytes > host_limit
            && let Some(last) = self.needed_last(Place::Host)
        {
            self.spill(last)?;
        }
        Ok(bytes)
    }

    /// Moves a page from the file into host memory.
    pub(super) fn read(&mut self, id: PageId, pace: Pace) -> Result<()> {
        let Page { bytes, copy: Some(offset), place: Place::File, .. } = *self.page(id) else { return Ok(()) };
        let Some(address) = self.storages.allocate(id, bytes)? else {
            self.queue(id, None);
            return Ok(());
        };
        self.set_place(id, self.beside_file());
        self.transfer(id, Transfer { direction: Direction::Read, address, bytes, offset }, pace)
    }

    /// Makes the page's bytes readable on the device.
    pub(super) fn restore(&mut self, id: PageId) -> Result<()> {
        self.read(id, Pace::Blocking)?;
        let page = self.page(id);
        if page.place == Place::Host || matches!(page.transfer, Some((Direction::Read, _))) {
            self.settle(id)?;
        }
        if self.page(id).place == Place::Host {
            self.storages.to_device(id)?;
            self.set_place(id, Place::Device);
        }
        Ok(())
    }

    /// Call when the page's bytes are about to change, once it has no transfer under way.
    pub(super) fn drop_copy(&mut self, id: PageId) {
        let page = self.pages[id].as_mut().expect("the page is live");
        if let (Some(offset), Some(store)) = (page.copy.take(), &mut self.store) {
            store.give_back(offset, page.bytes);
        }
    }

    pub(super) fn remove(&mut self, id: PageId) -> Result<Page> {
        self.settle(id)?;
        self.queue(id, None);
        // This takes its bytes off the host's count, if it was there.
        self.set_place(id, Place::File);
        self.drop_copy(id);
        Ok(self.pages[id].take().expect("the page is live"))
    }
}

impl Drop for Tiers {
    /// A transfer must not outlive the memory that it points into.
    fn drop(&mut self) {
        for (_, ticket) in self.pages.iter_mut().flatten().filter_map(|page| page.transfer.take()) {
            ticket.wait().ok();
        }
    }
}
