"""AdvStyle in Ultralytics' trainer. Usage: ultralytics_yolo.py DATA.yaml"""

import sys

from ultralytics import YOLO

import advstyle

model = YOLO("yolo11n.yaml")  # or yolo11n.pt, for pretrained weights
print(advstyle.attach(model))
model.train(data=sys.argv[1], epochs=1, imgsz=64, batch=2, plots=False)  # increase these for a real run

YOLO(model.trainer.best)  # best.pt and last.pt load without advstyle
