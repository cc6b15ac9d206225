//! The entities that an engine sees.

use dcgm_sys::{DCGM_FE_GPU_I, dcgmFieldValue_v2, dcgmMigHierarchyInfo_v2};

use super::connection::{Connection, Key, MAX_ENTITIES, Origin};
use super::decode::decode;
use crate::load::Failure;
use crate::watch::{Entity, EntityKind, Field, Value};

const NAME: u16 = 50;
const UUID: u16 = 54;
const PCI_BUS_ID: u16 = 57;
const COMPUTE_CAPABILITY: u16 = 63;

/// Each GPU, followed by its instances.
pub(super) fn all(engine: &Connection) -> Result<Vec<Entity>, Failure> {
    let gpus: Vec<Key> = engine.gpus()?.map(|id| Key(EntityKind::Gpu, id)).collect();
    let parts = engine.instances()?;
    let instances = parts.iter().filter(|part| part.entity.entityGroupId == DCGM_FE_GPU_I);
    let keys: Vec<Key> =
        instances.clone().map(|part| Key(EntityKind::GpuInstance, part.entity.entityId)).collect();
    let profiles = texts(engine, &keys, NAME)?;
    let [uuids, names, buses] = [UUID, NAME, PCI_BUS_ID].map(|field| texts(engine, &gpus, field));

    let mut all = Vec::new();
    for (((Key(_, id), uuid), name), bus) in gpus.into_iter().zip(uuids?).zip(names?).zip(buses?) {
        let gpu = Entity::gpu(id, uuid, name, bus);
        all.push(gpu.clone());
        for (part, profile) in instances.clone().zip(&profiles).filter(|(part, _)| part.parent.entityId == id)
        {
            let instance =
                gpu.with_instance(part.entity.entityId, part.info.nvmlInstanceId, profile.as_deref());
            all.push(instance.clone());
            let inside = parts.iter().filter(|part| is_in(part, &instance));
            all.extend(inside.map(|part| {
                instance.with_compute_instance(part.entity.entityId, part.info.nvmlComputeInstanceId)
            }));
        }
    }
    Ok(all)
}

/// Whether the engine reads the profiling fields of any of these entities from GPM, which no pause stops.
pub(super) fn has_gpm(engine: &Connection, entities: &[Entity]) -> Result<bool, Failure> {
    let parts = engine.instances()?;
    // A GPU instance with no compute instance in it has nothing to sample.
    let is_sampled = |entity: &&Entity| {
        entity.kind != EntityKind::GpuInstance || parts.iter().any(|part| is_in(part, entity))
    };
    let gpus: Vec<Key> =
        entities.iter().filter(is_sampled).map(|entity| Key(EntityKind::Gpu, entity.gpu)).collect();
    let capabilities = facts(engine, &gpus, COMPUTE_CAPABILITY)?;
    Ok(capabilities.iter().any(|value| matches!(value, Value::Integer(both) if engine.uses_gpm(both >> 16))))
}

fn is_in(part: &dcgmMigHierarchyInfo_v2, instance: &Entity) -> bool {
    (part.parent.entityGroupId, part.parent.entityId) == (DCGM_FE_GPU_I, instance.id)
}

fn texts(engine: &Connection, entities: &[Key], field: u16) -> Result<Vec<Option<String>>, Failure> {
    let text = |value| if let Value::Text(text) = value { Some(text) } else { None };
    Ok(facts(engine, entities, field)?.into_iter().map(text).collect())
}

fn facts(engine: &Connection, entities: &[Key], field: u16) -> Result<Vec<Value>, Failure> {
    let mut facts = Vec::new();
    for chunk in entities.chunks(MAX_ENTITIES) {
        let mut pairs: Vec<_> = chunk.iter().map(|&key| key.into()).collect();
        let mut values = vec![dcgmFieldValue_v2::default(); chunk.len()];
        engine.read(Origin::Driver, &mut pairs, &mut [field], &mut values)?;
        facts.extend(values.iter().map(|raw| {
            let mut value = Value::Integer(0);
            decode(raw, Field::new(field), &mut value);
            value
        }));
    }
    Ok(facts)
}
