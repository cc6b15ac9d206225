//! Another client of an engine, which calls libdcgm directly.

#![allow(dead_code, reason = "the benchmark uses a part of it")]

use std::ffi::CString;

use dcgm_sys::*;

/// Calls libdcgm, and gives its status.
macro_rules! status {
    ($dcgm:expr, $function:ident($($argument:expr),*)) => {{
        let function = $dcgm.$function.as_ref().unwrap();
        // SAFETY: each caller passes pointers that are valid for the call, and counts that fit them.
        unsafe { function($($argument),*) }.0
    }};
}

pub struct Client {
    dcgm: &'static Dcgm,
    handle: dcgmHandle_t,
}

impl Client {
    fn unconnected() -> Self {
        // SAFETY: it is libdcgm, and is never unloaded.
        let dcgm = Box::leak(Box::new(unsafe { Dcgm::new(sim::engine::library().unwrap()) }.unwrap()));
        assert_eq!(status!(dcgm, dcgmInit()), 0);
        Self { dcgm, handle: 0 }
    }

    pub fn connect(address: &str) -> Self {
        let mut client = Self::unconnected();
        let is_socket = address.starts_with('/').into();
        let mut options =
            dcgmConnectV2Params_v2 { addressIsUnixSocket: is_socket, ..dcgmConnectV2Params_v2::new() };
        let address = CString::new(address).unwrap();
        assert_eq!(
            status!(client.dcgm, dcgmConnect_v2(address.as_ptr(), &mut options, &mut client.handle)),
            0
        );
        client
    }

    /// Starts an engine in this process.
    pub fn embed() -> Self {
        let mut client = Self::unconnected();
        assert_eq!(status!(client.dcgm, dcgmStartEmbedded(DCGM_OPERATION_MODE_AUTO, &mut client.handle)), 0);
        client
    }

    /// Uses the engine that is embedded already, whose handle is always this.
    pub fn of_embedded() -> Self {
        Self { handle: 0x7fff_ffff, ..Self::unconnected() }
    }

    pub fn stop_embedded(self) {
        assert_eq!(status!(self.dcgm, dcgmStopEmbedded(self.handle)), 0);
    }

    pub fn read(
        &self,
        entities: &mut [dcgmGroupEntityPair_t],
        fields: &mut [u16],
        values: &mut [dcgmFieldValue_v2],
    ) {
        assert!(values.len() >= entities.len() * fields.len());
        let (rows, columns) = (entities.len() as u32, fields.len() as u32);
        let (entities, fields, values) = (entities.as_mut_ptr(), fields.as_mut_ptr(), values.as_mut_ptr());
        assert_eq!(
            status!(
                self.dcgm,
                dcgmEntitiesGetLatestValues(self.handle, entities, rows, fields, columns, 0, values)
            ),
            0
        );
    }

    /// The timestamp of the first GPU's last sample of a field.
    pub fn stamp(&self, field: u16) -> i64 {
        let mut value = [dcgmFieldValue_v2::default()];
        self.read(
            &mut [dcgmGroupEntityPair_t { entityGroupId: DCGM_FE_GPU, entityId: 0 }],
            &mut [field],
            &mut value,
        );
        value[0].ts
    }

    /// How many groups and field groups the engine holds, for all of its clients.
    pub fn groups(&self) -> (u32, u32) {
        let (mut ids, mut count) = ([0; DCGM_MAX_NUM_GROUPS as usize + 2], 0);
        assert_eq!(status!(self.dcgm, dcgmGroupGetAllIds(self.handle, ids.as_mut_ptr(), &mut count)), 0);
        let mut lists = Box::new(dcgmAllFieldGroup_v1::new());
        assert_eq!(status!(self.dcgm, dcgmFieldGroupGetAll(self.handle, &mut *lists)), 0);
        (count, lists.numFieldGroups)
    }

    /// Stops this connection's watch of a field on the first GPU.
    pub fn unwatch(&self, mut field: u16) {
        let (dcgm, handle, mut group, mut list) = (self.dcgm, self.handle, 0, 0);
        assert_eq!(
            status!(dcgm, dcgmGroupCreate(handle, DCGM_GROUP_EMPTY, c"other".as_ptr(), &mut group)),
            0
        );
        assert_eq!(status!(dcgm, dcgmGroupAddEntity(handle, group, DCGM_FE_GPU, 0)), 0);
        assert_eq!(
            status!(dcgm, dcgmFieldGroupCreate(handle, 1, &mut field, c"other".as_ptr(), &mut list)),
            0
        );
        assert_eq!(status!(dcgm, dcgmUnwatchFields(handle, group, list)), 0);
    }

    /// Makes field groups until the engine has room for no more, and gives the last.
    pub fn fill_field_groups(&self) -> dcgmFieldGrp_t {
        let mut last = 0;
        for number in 0.. {
            let (name, mut id) = (CString::new(format!("filler-{number}")).unwrap(), 0);
            match status!(self.dcgm, dcgmFieldGroupCreate(self.handle, 1, &mut 150, name.as_ptr(), &mut id)) {
                0 => last = id,
                status => {
                    assert_eq!(status, DCGM_ST_MAX_LIMIT.0);
                    break;
                }
            }
        }
        last
    }

    pub fn destroy_field_group(&self, id: dcgmFieldGrp_t) {
        assert_eq!(status!(self.dcgm, dcgmFieldGroupDestroy(self.handle, id)), 0);
    }
}
