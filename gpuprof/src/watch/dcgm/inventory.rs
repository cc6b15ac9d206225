//! The entities that an engine sees.

use dcgm_sys::{DCGM_FE_GPU_I, dcgmFieldValue_v2};

use super::connection::{Connection, Key, MAX_ENTITIES, Origin};
use super::decode::decode;
use crate::load::Failure;
use crate::watch::{Entity, EntityKind, Field, Value};

const NAME: u16 = 50;
const UUID: u16 = 54;
const PCI_BUS_ID: u16 = 57;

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
            let inside = parts.iter().filter(|part| {
                (part.parent.entityGroupId, part.parent.entityId) == (DCGM_FE_GPU_I, instance.id)
            });
            all.extend(inside.map(|part| {
                instance.with_compute_instance(part.entity.entityId, part.info.nvmlComputeInstanceId)
            }));
        }
    }
    Ok(all)
}

fn texts(engine: &Connection, entities: &[Key], field: u16) -> Result<Vec<Option<String>>, Failure> {
    let mut texts = Vec::new();
    for chunk in entities.chunks(MAX_ENTITIES) {
        let mut pairs: Vec<_> = chunk.iter().map(|&key| key.into()).collect();
        let mut values = vec![dcgmFieldValue_v2::default(); chunk.len()];
        engine.read(Origin::Driver, &mut pairs, &mut [field], &mut values)?;
        texts.extend(values.iter().map(|raw| {
            let mut value = Value::Integer(0);
            decode(raw, Field::new(field), &mut value);
            if let Value::Text(text) = value { Some(text) } else { None }
        }));
    }
    Ok(texts)
}
