from pipeline.usercode.shipping import dumps as dumps
