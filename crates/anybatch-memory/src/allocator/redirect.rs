//! Points one loaded library's calls to a C function at another function, by rewriting its import table.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, ptr};

use object::read::elf::{ElfFile64, ProgramHeader};
use object::{NativeEndian, Object, ObjectSymbol, ObjectSymbolTable, RelocationTarget};
use rustix::mm::{MprotectFlags, mprotect};

/// The public start of the dynamic loader's `link_map`.
#[repr(C)]
struct LinkMap {
    base: usize,
    path: *const c_char,
}

/// One entry of an import table.
pub(super) struct Slot {
    address: usize,
    read_only: bool,
}

/// The load address and file of `library`, if it is loaded. It then stays loaded for good.
#[expect(unsafe_code)]
fn locate(library: &CStr) -> Option<(usize, String)> {
    let mut map: *const LinkMap = ptr::null();
    // SAFETY: RTLD_NOLOAD runs no code, and dlinfo fills `map` with a pointer that lives as long as the library.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if handle.is_null() || libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) != 0 {
            return None;
        }
        Some(((*map).base, CStr::from_ptr((*map).path).to_str().ok()?.to_owned()))
    }
}

/// The definition of `function` that `library`'s own calls reach: a preloaded one comes before its own.
#[expect(unsafe_code)]
pub(super) fn resolve(library: &CStr, function: &CStr) -> Option<*mut c_void> {
    // SAFETY: RTLD_NOLOAD runs no code, and dlsym gets a valid handle.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let scopes = (!handle.is_null()).then_some([libc::RTLD_DEFAULT, handle])?;
        scopes.into_iter().map(|scope| libc::dlsym(scope, function.as_ptr())).find(|address| !address.is_null())
    }
}

/// The slots through which `library` calls each of `functions`. `None` unless it imports them all.
pub(super) fn find<const N: usize>(library: &CStr, functions: [&str; N]) -> Option<[Vec<Slot>; N]> {
    let (base, path) = locate(library)?;
    // The kernel marks a file that was replaced after loading, whose offsets would be another build's.
    let real_path = fs::canonicalize(&path).ok()?;
    fs::read_to_string("/proc/self/maps").ok()?.lines().find(|line| line.ends_with(&*real_path.to_string_lossy()))?;
    let bytes = fs::read(path).ok()?;
    let file = ElfFile64::<NativeEndian>::parse(&*bytes).ok()?;
    let symbols = file.dynamic_symbol_table()?;
    let endian = file.endian();
    let page = rustix::param::page_size() as u64;
    // The dynamic loader rounds the end of the protected segment down to a page.
    let is_read_only = |offset: u64| {
        file.elf_program_headers().iter().any(|header| {
            let (start, end) = (header.p_vaddr(endian), header.p_vaddr(endian) + header.p_memsz(endian));
            header.p_type(endian) == object::elf::PT_GNU_RELRO && (start..end - end % page).contains(&offset)
        })
    };
    let mut slots = functions.map(|_| Vec::new());
    for (offset, relocation) in file.dynamic_relocations()? {
        if let RelocationTarget::Symbol(index) = relocation.target()
            && let Ok(name) = symbols.symbol_by_index(index).and_then(|symbol| symbol.name())
            && let Some(position) = functions.iter().position(|function| *function == name)
        {
            slots[position].push(Slot { address: base + offset as usize, read_only: is_read_only(offset) });
        }
    }
    slots.iter().all(|slots| !slots.is_empty()).then_some(slots)
}

impl Slot {
    /// # Safety
    ///
    /// `function` must have the signature and the contract of the import, and stay loaded.
    #[expect(unsafe_code)]
    pub(super) unsafe fn point_at(&self, function: *const c_void) -> bool {
        let size = rustix::param::page_size();
        let page = ptr::with_exposed_provenance_mut(self.address - self.address % size);
        // SAFETY: the slot is an aligned pointer in the library's data, and callers see its old value or its new one.
        unsafe {
            if self.read_only && mprotect(page, size, MprotectFlags::READ | MprotectFlags::WRITE).is_err() {
                return false;
            }
            let slot = AtomicUsize::from_ptr(ptr::with_exposed_provenance_mut(self.address));
            slot.store(function.expose_provenance(), Ordering::SeqCst);
            if self.read_only {
                mprotect(page, size, MprotectFlags::READ).ok();
            }
        }
        true
    }
}
