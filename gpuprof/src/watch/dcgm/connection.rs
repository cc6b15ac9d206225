//! The calls that take an engine's handle, each wrapped once.

use std::ffi::CString;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use dcgm_sys::*;

use crate::device::{EngineAddress, output};
use crate::load::{Dcgm, Failure, call};
use crate::watch::{Entity, EntityKind};

/// The most entities in a group or a read, in 3.x.
pub(super) const MAX_ENTITIES: usize = 64;
/// The most fields in one message to the profiling module. A field group holds 127.
pub(super) const MAX_FIELDS: usize = 64;

/// The handle of an embedded engine of gpuprof's that failed to stop, or 0.
pub(super) static UNSTOPPED: AtomicUsize = AtomicUsize::new(0);

/// An entity as DCGM names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(pub EntityKind, pub u32);

impl From<&Entity> for Key {
    fn from(entity: &Entity) -> Self {
        Self(entity.kind, entity.id)
    }
}

impl From<Key> for dcgmGroupEntityPair_t {
    fn from(Key(kind, id): Key) -> Self {
        let kind = match kind {
            EntityKind::Gpu => DCGM_FE_GPU,
            EntityKind::GpuInstance => DCGM_FE_GPU_I,
            EntityKind::ComputeInstance => DCGM_FE_GPU_CI,
        };
        Self { entityGroupId: kind, entityId: id }
    }
}

/// Where a read takes its values from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    Cache,
    /// Never for a profiling field, which crashes 4.x.
    Driver,
}

/// An engine's handle. The worker drops every copy before it closes the connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Connection {
    dcgm: &'static Dcgm,
    handle: dcgmHandle_t,
    is_embedded: bool,
    is_tcp: bool,
}

impl Connection {
    pub(super) fn new(dcgm: &'static Dcgm, handle: dcgmHandle_t, address: Option<&EngineAddress>) -> Self {
        let is_tcp = matches!(address, Some(EngineAddress::Tcp { .. }));
        Self { dcgm, handle, is_embedded: address.is_none(), is_tcp }
    }

    pub(super) fn close(&self) -> Result<(), Failure> {
        let dcgm = self.dcgm;
        // SAFETY: the handle is libdcgm's.
        unsafe {
            if self.is_embedded {
                call!(dcgm.dcgmStopEmbedded(self.handle))
                    .inspect_err(|_| UNSTOPPED.store(self.handle, Ordering::Relaxed))
            } else {
                call!(dcgm.dcgmDisconnect(self.handle))
            }
        }
    }

    /// How many numbers one read should ask for at most.
    ///
    /// The engine writes 16 KiB at a time, and TCP holds back a second piece for 40 ms. A number takes 32 bytes, and
    /// 4.x's header takes half of the room.
    pub(super) fn read_budget(&self) -> usize {
        match self.dcgm.version {
            3 if self.is_tcp => 448,
            _ if self.is_tcp => 228,
            _ => 1024,
        }
    }

    /// Whether DCP fields come from GPM on a GPU of this major compute capability. 3.x uses it on Hopper alone.
    pub(super) fn uses_gpm(&self, major: i64) -> bool {
        major == 9 || (major > 9 && self.dcgm.version > 3)
    }

    pub(super) fn gpus(&self) -> Result<impl Iterator<Item = u32> + use<>, Failure> {
        let dcgm = self.dcgm;
        let (ids, count) = output(([0; DCGM_MAX_NUM_DEVICES as usize], 0), |(ids, count)| {
            // SAFETY: the array has the length that the call fills at most.
            unsafe { call!(dcgm.dcgmGetAllDevices(self.handle, ids.as_mut_ptr(), count)) }
        })?;
        Ok(ids.into_iter().take(count.try_into().unwrap_or(0)))
    }

    /// Each GPU instance, followed by its compute instances.
    pub(super) fn instances(&self) -> Result<Vec<dcgmMigHierarchyInfo_v2>, Failure> {
        let dcgm = self.dcgm;
        let all = output(Box::new(dcgmMigHierarchy_v2::new()), |all| {
            // SAFETY: the pointer is valid for the call, and the struct is tagged.
            unsafe { call!(dcgm.dcgmGetGpuInstanceHierarchy(self.handle, &mut **all)) }
        })?;
        Ok(all.entityList.iter().take(all.count as usize).copied().collect())
    }

    /// Fills the start of `values` with a row of fields for each entity.
    pub(super) fn read(
        &self,
        origin: Origin,
        entities: &mut [dcgmGroupEntityPair_t],
        fields: &mut [u16],
        values: &mut [dcgmFieldValue_v2],
    ) -> Result<(), Failure> {
        let dcgm = self.dcgm;
        let values = values[..entities.len() * fields.len()].as_mut_ptr();
        let flags = if origin == Origin::Driver { DCGM_FV_FLAG_LIVE_DATA } else { 0 };
        let (rows, columns) = (entities.len() as u32, fields.len() as u32);
        // SAFETY: the counts are the slices' lengths, and `values` has room for their product.
        unsafe {
            call!(dcgm.dcgmEntitiesGetLatestValues(
                self.handle,
                entities.as_mut_ptr(),
                rows,
                fields.as_mut_ptr(),
                columns,
                flags,
                values
            ))
        }
    }

    pub(super) fn group(&self, entities: &[Key]) -> Result<Group, Failure> {
        let (dcgm, name) = (self.dcgm, unique_name());
        // SAFETY: the pointers are valid for the call.
        let id = output(0, |id| unsafe {
            call!(dcgm.dcgmGroupCreate(self.handle, DCGM_GROUP_EMPTY, name.as_ptr(), id))
        })?;
        let group = Group(id);
        let added = entities.iter().map(|&key| dcgmGroupEntityPair_t::from(key)).try_for_each(|entity| {
            // SAFETY: the call takes no pointer.
            unsafe { call!(dcgm.dcgmGroupAddEntity(self.handle, id, entity.entityGroupId, entity.entityId)) }
        });
        match added {
            Ok(()) => Ok(group),
            Err(failure) => Err(self.destroy(group).err().unwrap_or(failure)),
        }
    }

    pub(super) fn destroy(&self, group: Group) -> Result<(), Failure> {
        let dcgm = self.dcgm;
        // SAFETY: the call takes no pointer.
        unsafe { call!(dcgm.dcgmGroupDestroy(self.handle, group.0)) }
    }

    /// Starts, changes or, with no interval, stops the sampling of these fields.
    pub(super) fn set_watch(
        &self,
        group: &Group,
        fields: &[u16],
        interval: Option<Duration>,
    ) -> Result<(), Failure> {
        let (dcgm, name, mut fields) = (self.dcgm, unique_name(), fields.to_vec());
        // SAFETY: the count is the list's length, and the pointers are valid for the calls.
        unsafe {
            let (count, fields) = (fields.len() as i32, fields.as_mut_ptr());
            let list = output(0, |id| {
                call!(dcgm.dcgmFieldGroupCreate(self.handle, count, fields, name.as_ptr(), id))
            })?;
            let set = match interval {
                // It keeps two samples, of any age.
                Some(interval) => call!(dcgm.dcgmWatchFields(
                    self.handle,
                    group.0,
                    list,
                    interval.as_micros() as i64,
                    0.0,
                    2
                )),
                None => call!(dcgm.dcgmUnwatchFields(self.handle, group.0, list)),
            };
            // The watch outlives the list, and all of an engine's clients share some 60 of those.
            set.and(call!(dcgm.dcgmFieldGroupDestroy(self.handle, list)))
        }
    }

    pub(super) fn set_paused(&self, paused: bool) -> Result<(), Failure> {
        let dcgm = self.dcgm;
        // SAFETY: the calls take no pointer.
        unsafe {
            if paused {
                call!(dcgm.dcgmProfPause(self.handle))
            } else {
                call!(dcgm.dcgmProfResume(self.handle))
            }
        }
    }
}

/// A group of entities in the engine.
#[derive(Debug)]
pub(super) struct Group(dcgmGpuGrp_t);

/// A name must be unique among all of an engine's clients, and those in containers share process ids.
fn unique_name() -> CString {
    CString::new(format!("gpuprof-{:016x}", RandomState::new().hash_one(std::process::id())))
        .unwrap_or_default()
}
